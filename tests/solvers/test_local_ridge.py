import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.confounds.regression import ConfoundRegressor
from bids_wrapi.solvers.local_ridge import LocalRidge

N_SAMPLES = 23
ROWS = np.arange(N_SAMPLES)
FORMULAS = ["predict_in_sample_space", "predict_in_feature_space"]


def make_folds(codes, unused=()):
    return [
        (np.setdiff1d(ROWS[codes != code], unused), ROWS[codes == code])
        for code in np.unique(codes)
    ]


def make_ridge(folds, confounds, targets):
    return LocalRidge(folds, ConfoundRegressor(confounds, N_SAMPLES).nuisance, targets)


def refit_each_fold(maps, confounds, targets, folds):
    """Regress out the confounds in each training set, and solve the normal equations."""
    covariates = np.column_stack([np.ones(N_SAMPLES), confounds])
    outputs, residual_targets = np.empty((2, *targets.shape))
    for train, test in folds:
        x, y = (
            values - covariates @ np.linalg.lstsq(covariates[train], values[train])[0]
            for values in (maps, targets)
        )
        weights = np.linalg.solve(x[train].T @ x[train] + np.eye(x.shape[1]), x[train].T @ y[train])
        outputs[test] = x[test] @ weights
        residual_targets[test] = y[test]
    return outputs, residual_targets


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("n_columns", [3, 40])
@pytest.mark.parametrize("n_confounds", [0, 3])
@pytest.mark.parametrize(
    "folds", [make_folds(ROWS), make_folds(ROWS % 4), make_folds(ROWS // 9, unused=[0, 22])]
)
def test_predict_matches_refitting_each_fold(formula, n_columns, n_confounds, folds):
    rng = np.random.default_rng(0)
    maps = 5 + rng.normal(size=(N_SAMPLES, n_columns))
    confounds = rng.normal(size=(N_SAMPLES, n_confounds))
    targets = 70 + 10 * rng.normal(size=(N_SAMPLES, 4))
    ridge = make_ridge(folds, confounds, targets)
    expected, expected_targets = refit_each_fold(maps, confounds, targets, folds)

    outputs = getattr(ridge, formula)(ridge.residualize(maps).T[None].copy())[0]

    # Products with the targets, whose SD is 10, are in float32.
    assert_allclose(outputs * ridge.target_scale, expected, atol=1e-4)
    held_out_targets = ridge.compute_held_out_targets() * ridge.target_scale
    assert_allclose(held_out_targets, expected_targets, atol=1e-4)


@pytest.mark.parametrize("formula", FORMULAS)
def test_predict_ignores_held_out_targets_of_an_unseen_site(formula):
    rng = np.random.default_rng(0)
    sites = ROWS % 3
    targets = np.repeat(rng.normal(size=(N_SAMPLES, 1)), 2, axis=1)
    targets[sites == 0, 1] = rng.normal(size=8)
    ridge = make_ridge(make_folds(sites), np.eye(3)[sites], targets)
    maps = ridge.residualize(rng.normal(size=(N_SAMPLES, 6)))

    outputs = getattr(ridge, formula)(maps.T[None].copy())[0]

    assert_allclose(outputs[sites == 0, 0], outputs[sites == 0, 1], atol=1e-6)
    assert np.abs(np.diff(outputs[sites != 0])).max() > 0.01


def test_predict_is_invariant_to_units_and_padding():
    rng = np.random.default_rng(0)
    ridge = make_ridge(make_folds(ROWS), np.empty((N_SAMPLES, 0)), rng.normal(size=(N_SAMPLES, 2)))
    maps = ridge.residualize(rng.normal(size=(N_SAMPLES, 5))).T
    padded = np.pad(maps, ((0, 30), (0, 0)))

    outputs = ridge.predict(np.array([1e-30 * padded, 1e30 * padded, 0 * padded]))

    assert_allclose(outputs[:2], ridge.predict(np.array([maps, maps])), atol=1e-6)
    assert not outputs[2].any()
