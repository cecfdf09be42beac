"""Every estimator on singular kernels, and on kernels that rounding has made indefinite."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_wrapi.confounds.regression import ConfoundRegressor
from bids_wrapi.estimators.data import FoldData, split_kernels
from bids_wrapi.linalg.cholesky import invert_with_ridge
from bids_wrapi.solvers.smo import MIN_WARM_START_FITS, MIN_WARM_START_SAMPLES
from tests.estimator_helpers import ESTIMATOR_CASES, make_estimator

TEST_COUNT = 10
CASES = [case for case in ESTIMATOR_CASES if case.values[1] < 3]


def simulate_problem(sample_count, fit_count, class_count):
    """Return features (sample_count, 6), a confound, and targets (fit_count, sample_count).

    The first target is the first feature without noise, the second has some, and the rest are null.
    """
    rng = np.random.default_rng(0)
    features, confound = rng.normal(size=(sample_count, 6)), rng.normal(size=sample_count)
    targets = rng.normal(size=(fit_count, sample_count))
    targets[0] = features[:, 0]
    targets[1] = features[:, 0] + 0.3 * targets[1]
    return features, confound, np.sign(targets) if class_count else targets


def build_fold(feature_sets, confound, targets):
    """Return one fold, with a kernel for each feature set and the last rows held out."""
    train, test = np.split(np.arange(targets.shape[1]), [-TEST_COUNT])
    centered = [features - features.mean(axis=0) for features in feature_sets]
    kernels = np.array([features @ features.T for features in centered])
    regressor = None if confound is None else ConfoundRegressor(confound[:, None], len(train))
    training, cross = split_kernels(kernels, np.arange(targets.shape[1]), train, test, regressor)
    return FoldData(training, targets[:, None, train], cross)


def fit_and_predict(estimator, data):
    """Return the test outputs less any threshold, shape (fit_count, TEST_COUNT)."""
    fit = estimator.fit(data.training, data.targets)
    threshold = 0 if fit.threshold is None else fit.threshold[..., None]
    return (fit.predict(data.test) - threshold)[:, 0]


@pytest.mark.parametrize(("estimator", "class_count"), CASES)
@pytest.mark.parametrize("has_confound", [False, True])
def test_fit_recovers_signal_from_singular_kernels(estimator, class_count, has_confound):
    features, confound, targets = simulate_problem(50, 4, class_count)
    repeated_rows = np.r_[:20, :20, 40:50]
    cases = {
        "rank 1": ([features[:, :1]], slice(None)),
        "few features": ([features[:, :2], features[:, 2:]], slice(None)),
        "duplicated rows": ([features], repeated_rows),
        "explained feature": ([features[:, :2], np.outer(confound, [1, 2])], slice(None)),
        "unequal scales": ([features * np.logspace(8, -7, 6)], slice(None)),
    }
    for name, (feature_sets, rows) in cases.items():
        selected_confound = confound[rows] if has_confound else None
        data = build_fold(
            [features[rows] for features in feature_sets], selected_confound, targets[:, rows]
        )

        outputs = fit_and_predict(estimator, data)

        assert np.isfinite(outputs).all(), name
        assert np.corrcoef(outputs[0], features[-TEST_COUNT:, 0])[0, 1] > 0.7, name


def assert_explained_column_has_no_effect(estimator, features, confound, targets, kernel_count):
    feature_sets = np.hsplit(features, kernel_count)
    with_column = [np.column_stack([features, 5e5 * confound]) for features in feature_sets]
    data = build_fold(with_column, confound, targets)
    assert np.linalg.eigvalsh(data.training.kernels).min() < -1e-6

    expected = fit_and_predict(estimator, build_fold(feature_sets, confound, targets))

    # The kernel's entries keep about four digits, and the outputs are of order 1.
    assert_allclose(fit_and_predict(estimator, data), expected, rtol=0.02, atol=0.02)


@pytest.mark.parametrize(("estimator", "class_count"), CASES)
@pytest.mark.parametrize("kernel_count", [1, 2])
def test_fit_ignores_large_column_that_confound_explains(estimator, class_count, kernel_count):
    assert_explained_column_has_no_effect(
        estimator, *simulate_problem(36, 6, class_count), kernel_count
    )


def test_svm_warm_start_ignores_large_column_that_confound_explains():
    data = simulate_problem(MIN_WARM_START_SAMPLES + TEST_COUNT, MIN_WARM_START_FITS, 2)
    assert_explained_column_has_no_effect(make_estimator("svm", 2), *data, kernel_count=1)


@pytest.mark.parametrize(("estimator", "class_count"), CASES)
def test_remove_rounding_errors_keeps_accurate_kernels(estimator, class_count):
    features, confound, targets = simulate_problem(30, 3, class_count)
    data = build_fold([features], confound, targets)
    expected = estimator.fit.__wrapped__(estimator, data.training, data.targets)
    assert_array_equal(estimator.fit(data.training, data.targets).dual, expected.dual)


def test_invert_with_ridge_clips_negative_eigenvalues():
    vectors = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    indefinite, clipped = (vectors * [smallest, 0, 1, 2] @ vectors.T for smallest in (-1e-2, 0))
    expected = np.linalg.inv(clipped + 1e-3 * np.eye(4))
    assert_allclose(invert_with_ridge(indefinite, 1e-3), expected, rtol=1e-9)
