import numpy as np
import pytest
from sklearn import metrics

from bids_wrapi.analyses.baselines import compute_baseline_scores
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.model_selection.design import Design


@pytest.mark.parametrize("n_classes", [0, 2])
def test_compute_baseline_scores_matches_population_scores(n_classes):
    rng, subjects = np.random.default_rng(0), np.arange(2000)
    sites, age = subjects % 2, rng.normal(size=2000)
    target = 2.0 * sites + age**2 + rng.normal(size=2000)
    expected = {"site": 1 / 4, "confounds": 2 / 4, "site and confounds": 3 / 4}
    if n_classes:
        target = 1.0 * (target < 2)
        predictors = (sites, age**2, 2 * sites + age**2)
        expected = dict(
            zip(expected, (metrics.roc_auc_score(target == 0, x) for x in predictors), strict=True)
        )
    design = Design(target, n_classes, subjects, subjects, sites, (Confound("age", age),))
    scores = {row.predictors: row.value for row in compute_baseline_scores(design, rng)}
    assert scores == pytest.approx(expected, abs=0.04)
