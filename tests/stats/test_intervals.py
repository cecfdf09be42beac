import numpy as np
import pytest
from scipy import stats

from bids_wrapi.stats.intervals import (
    compute_classification_intervals,
    compute_regression_intervals,
)


@pytest.mark.parametrize(("n", "separation"), [(16, 0.5), (16, 2.5), (100, 1.0)])
def test_compute_intervals_cover_true_scores(n, separation):
    rng, groups, covered = np.random.default_rng(0), np.arange(n), []
    classes = 1.0 * (groups >= n // 3)
    truth = {
        "auc": stats.norm.cdf(separation / np.sqrt(2)),
        "balanced_accuracy": stats.norm.cdf(separation / 2),
        "r": separation / np.hypot(separation, 1),
        "mae": np.sqrt(2 / np.pi),
    }
    for noise, target in rng.normal(size=(500, 2, n)):
        outputs = noise + separation * (0.5 - classes)
        auc = np.mean(outputs[classes == 0, None] > outputs[classes == 1])
        r = np.corrcoef(target, separation * target + noise)[0, 1]
        intervals = {
            **compute_classification_intervals(classes, 1.0 * (outputs < 0), auc, groups, 2),
            **compute_regression_intervals(noise, r, groups),
        }
        covered.append([low <= truth[name] <= high for name, (low, high) in intervals.items()])
    # 500 trials estimate 95% coverage to within 3%. Small samples are discrete, so conservative.
    assert np.min(np.mean(covered, axis=0)) > 0.92
    assert n < 100 or np.max(np.mean(covered, axis=0)) < 0.985
