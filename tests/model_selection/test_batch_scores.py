import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.model_selection import metrics
from bids_wrapi.model_selection.batch_scores import AucScorer, CorrelationScorer
from bids_wrapi.model_selection.design import Design

ROWS = np.arange(20)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("n_sites", [1, 3])
def test_auc_scorer_matches_rank_sums_with_ties_and_varying_class_sizes(n_classes, n_sites):
    rng = np.random.default_rng(0)
    sites = ROWS % n_sites
    targets = rng.integers(n_classes, size=(150, 20)).astype(float)
    labels = Design(targets[0], n_classes, ROWS, ROWS, sites).encode(targets)
    outputs = rng.integers(6, size=labels.shape).astype(np.float32)
    expected = metrics.compute_auc_within_sites(targets, outputs, sites)["auc_within_sites"]

    scores = AucScorer(labels, sites).score(outputs.reshape(1, -1, 20).mT.copy())

    assert_allclose(scores[0], expected.values, rtol=1e-12)


def test_correlation_scorer_matches_correlation_within_sites():
    targets, outputs = np.random.default_rng(0).normal(size=(2, 9, 20)) + ROWS % 3
    expected = metrics.compute_regression_within_sites(targets, outputs, ROWS % 3)

    scores = CorrelationScorer(targets.T, ROWS % 3).score(np.array([outputs.T, 0 * outputs.T]))

    assert_allclose(scores[0], expected["r_within_sites"].values, atol=1e-6)  # float32
    assert not scores[1].any()
