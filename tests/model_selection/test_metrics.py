import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from bids_wrapi.model_selection.metrics import (
    compute_auc_within_sites,
    compute_classification_scores,
    compute_probability_scores,
    compute_regression_scores,
    compute_regression_within_sites,
)


def test_compute_classification_scores_matches_sklearn_with_ties():
    rng = np.random.default_rng(0)
    targets, predictions = rng.integers(2, size=(2, 5, 30)).astype(float)
    decisions = rng.integers(6, size=(5, 30)).astype(float)
    scores = compute_classification_scores(targets, predictions, decisions[:, None], ["a", "b"])
    for fit, (y, predicted) in enumerate(zip(targets, predictions, strict=True)):
        ppv, accuracy, *_ = metrics.precision_recall_fscore_support(y, predicted)
        expected = [
            metrics.roc_auc_score(y == 0, decisions[fit]),
            metrics.balanced_accuracy_score(y, predicted),
            *accuracy,
            *ppv,
        ]
        assert_allclose([score.values[fit] for score in scores.values()], expected)
    assert list(scores) == [
        "auc",
        "balanced_accuracy",
        "accuracy_a",
        "accuracy_b",
        "ppv_a",
        "ppv_b",
    ]


def test_compute_regression_scores_matches_sklearn():
    targets, predictions = np.random.default_rng(0).normal(size=(2, 4, 30))
    references = {
        "r2": metrics.r2_score,
        "r": lambda y, p: stats.pearsonr(y, p)[0],
        "mse": metrics.mean_squared_error,
        "mae": metrics.mean_absolute_error,
    }
    for name, score in compute_regression_scores(targets, predictions).items():
        assert_allclose(score.values, list(map(references[name], targets, predictions)))
        assert score.larger_is_better == (name in ("r", "r2"))


def test_compute_classification_scores_has_nan_ppv_for_unpredicted_class():
    targets = np.array([[0.0, 1, 1], [1, 0, 1]])
    ppv = compute_classification_scores(targets, np.ones((2, 3)), targets[:, None], ["a", "b"])[
        "ppv_a"
    ]
    assert np.isnan([ppv.value, ppv.chance, ppv.p]).all()


@pytest.mark.parametrize("n_classes", [2, 4])
def test_compute_probability_scores_and_multiclass_auc_match_sklearn(n_classes):
    rng = np.random.default_rng(0)
    y, p = rng.integers(n_classes, size=200), rng.dirichlet(np.ones(n_classes), 200)
    scores = compute_probability_scores(y[None], p.T[None])
    assert scores["log_loss"].value == pytest.approx(metrics.log_loss(y, p))
    assert scores["brier"].value == pytest.approx(
        metrics.brier_score_loss(y, p, scale_by_half=True)
    )
    binned = p[:, :1] if n_classes == 2 else p
    truth = y[:, None] == np.arange(binned.shape[1])
    observed, expected = calibration_curve(truth.ravel(), binned.ravel(), n_bins=5)
    counts = np.bincount((5 * binned.ravel()).astype(int))
    assert scores["calibration_error"].value == pytest.approx(
        np.average(abs(observed - expected), weights=counts)
    )

    auc = compute_classification_scores(y[None], y[None], binned.T[None], "abcd"[:n_classes])[
        "auc"
    ].value
    assert auc == pytest.approx(metrics.roc_auc_score(truth, binned))


def test_compute_within_site_scores_ignore_site_offsets():
    rng, sites = np.random.default_rng(0), np.arange(60) // 20
    classes, outputs = 1.0 * (rng.random(60) < 0.2 + 0.3 * sites), rng.normal(size=60) - 9 * sites
    by_site = [(classes[sites == site], outputs[sites == site]) for site in range(3)]
    expected = np.average(
        [metrics.roc_auc_score(y == 0, d) for y, d in by_site],
        weights=[y.sum() * (1 - y).sum() for y, _ in by_site],
    )
    scores = compute_auc_within_sites(classes[None], outputs[None, None], sites)
    assert scores["auc_within_sites"].value == pytest.approx(expected)

    target = rng.normal(size=60) - 9 * sites
    centered = [x - x.reshape(3, 20).mean(axis=1)[sites] for x in (target, outputs)]
    scores = compute_regression_within_sites(target[None], outputs[None], sites)
    assert scores["r_within_sites"].value == pytest.approx(stats.pearsonr(*centered)[0])
    assert scores["r2_within_sites"].value == pytest.approx(metrics.r2_score(*centered))
