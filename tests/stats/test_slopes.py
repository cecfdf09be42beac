import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

from bids_wrapi.stats.slopes import (
    build_slope_estimators,
    estimate_regional_slopes,
    estimate_slope_noise,
)


def make_nuisance(confounds):
    return np.linalg.qr(confounds - confounds.mean(axis=0))[0]


def compute_grams(estimators, regions):
    residuals = [[item.compute_residuals(maps) for item in estimators] for maps in regions]
    return np.array(residuals) @ np.array(residuals).mT


def test_estimate_regional_slopes_matches_statsmodels_hc2():
    rng = np.random.default_rng(0)
    confounds = rng.normal(size=(30, 2))
    target = confounds[:, 0] + rng.normal(size=30)
    means = rng.normal(size=(30, 2, 3)) * np.exp(target)[:, None, None]
    estimators = build_slope_estimators(target, 0, make_nuisance(confounds), np.arange(30))

    actual = estimate_regional_slopes(estimators, means)

    regressors = sm.add_constant(np.column_stack([target, confounds]))
    for component, region in np.ndindex(2, 3):
        fit = sm.OLS(means[:, component, region], regressors).fit(cov_type="HC2")
        assert actual.slope[component, region] == pytest.approx(fit.params[1])
        assert actual.variance[component, region] == pytest.approx(fit.bse[1] ** 2)


@pytest.mark.parametrize("count", [24, 23])
def test_estimate_regional_slopes_is_paired_t_test_of_complete_subjects(count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(12, 2)) + 10 * rng.normal(size=(12, 1))
    target, subjects = np.tile([0.0, 1.0], 12), np.repeat(np.arange(12), 2)
    estimators = build_slope_estimators(target[:count], 2, np.empty((count, 0)), subjects[:count])

    actual = estimate_regional_slopes(estimators, values.reshape(24, 1, 1)[:count])

    differences = (values[:, 0] - values[:, 1])[: count // 2]
    variance = differences.var(ddof=1) / len(differences)
    expected = differences.mean(), variance, len(differences) - 1
    assert_allclose([field.item() for field in actual], expected)


def test_build_slope_estimators_contrasts_classes_regardless_of_their_sizes():
    target = np.repeat([0.0, 1.0, 2.0], [20, 3, 7])
    estimators = build_slope_estimators(target, 3, np.empty((30, 0)), np.arange(30))

    values = np.array([1.0, 4.0, 10.0])[target.astype(int)]
    assert_allclose([item.coefficients @ values for item in estimators], [-6, -1.5, 7.5])


def test_build_slope_estimators_returns_nothing_if_confound_equals_target():
    target = np.arange(20.0)
    assert build_slope_estimators(target, 0, make_nuisance(target[:, None]), np.arange(20)) == []


@pytest.mark.parametrize("group_size", [1, 2])
def test_estimate_slope_noise_matches_moments_of_simulated_errors(group_size):
    """The noise grows with the target's distance from its mean, and is shared within groups."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), group_size)
    target = rng.uniform(-1, 1, 30)[groups]
    nuisance = make_nuisance(rng.normal(size=(30, 2))[groups])
    estimators = build_slope_estimators(target, 0, nuisance, groups)
    shape = 600, len(groups), 20
    regions = rng.normal(size=shape)[:, groups] + 0.5 * rng.normal(size=shape)
    regions *= 0.5 + np.abs(target)[:, None]

    noise = estimate_slope_noise(estimators, compute_grams(estimators, regions), seed=1)

    errors = ((estimators[0].coefficients @ regions) ** 2).sum(axis=1) - noise.bias
    # Three standard errors of the mean and of the standard deviation of 600 errors.
    assert abs(errors.mean()) < 3 * errors.std() / np.sqrt(600)
    # `sd` is conservative under such noise: 11% too high with 30 groups, and 5% with 80.
    assert np.sqrt(np.mean(noise.sd**2)) / errors.std() == pytest.approx(1.11, abs=0.1)


def test_estimate_slope_noise_has_no_sd_where_one_subject_or_none_varies():
    estimators = build_slope_estimators(np.arange(20.0), 0, np.empty((20, 0)), np.arange(20))
    regions = np.zeros((2, 20, 5))
    regions[0, 3] = 1

    noise = estimate_slope_noise(estimators, compute_grams(estimators, regions), seed=1)

    assert noise.sd.tolist() == [0, 0]
