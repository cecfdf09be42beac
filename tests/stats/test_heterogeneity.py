import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.oneway import anova_oneway

from bids_wrapi.stats.heterogeneity import (
    compare_regional_slopes,
    compare_slope_maps,
    compute_meta_analysis,
    compute_welch_p,
)
from bids_wrapi.stats.slopes import RegionalSlopes, SlopeNoise


def summarize_sample(values):
    """The mean of each column, as if it were a slope."""
    variance = values.var(axis=0, ddof=1) / len(values)
    return RegionalSlopes(values.mean(axis=0)[None], variance[None], np.array([len(values) - 1]))


def draw_samples(shifts, n_regions=1):
    rng = np.random.default_rng(0)
    return [
        rng.normal(shift, 1 + index, (12 + 9 * index, n_regions))
        for index, shift in enumerate(shifts)
    ]


@pytest.mark.parametrize("shifts", [(0, 1), (0, 1, 0, 2)])
def test_compute_welch_p_matches_statsmodels(shifts):
    samples = draw_samples(shifts)
    expected = anova_oneway([sample[:, 0] for sample in samples], use_var="unequal").pvalue

    assert compute_welch_p(list(map(summarize_sample, samples))).item() == pytest.approx(expected)


def test_compute_welch_p_is_valid_in_far_tail_for_small_against_large_site():
    rng = np.random.default_rng(0)
    shape = 1, 400_000
    sites = [
        RegionalSlopes(
            rng.normal(0, sd, shape), sd**2 * rng.chisquare(dof, shape) / dof, np.array([dof])
        )
        for sd, dof in ((2.6, 10), (1, 70))
    ]

    # 80 are expected, with a standard error of 9.
    assert np.sum(compute_welch_p(sites) <= 2e-4) < 107


def test_compute_meta_analysis_matches_statsmodels():
    sites = list(map(summarize_sample, draw_samples((0, 3, 0, 2))))
    slopes, variances = (np.ravel([site[field] for site in sites]) for field in (0, 1))
    expected = combine_effects(slopes, variances, method_re="dl")

    actual = compute_meta_analysis(sites)

    assert_allclose(
        np.ravel([actual.slope, actual.t, actual.tau**2, actual.i_squared]),
        [
            expected.mean_effect_fe,
            expected.mean_effect_fe / expected.sd_eff_w_fe,
            expected.tau2,
            expected.i2,
        ],
    )


def test_compute_meta_analysis_interval_covers_true_slope():
    result = compute_meta_analysis(list(map(summarize_sample, draw_samples((1, 1, 1), 4000))))

    # Three standard errors of a rate in 4,000 regions.
    assert np.mean((result.low < 1) & (result.high > 1)) == pytest.approx(0.95, abs=0.011)


def test_compare_regional_slopes_finds_deviating_site_and_region():
    samples = draw_samples((0, 0, 0), n_regions=10)
    samples[1][:, 4] += 4

    tests = compare_regional_slopes(list(map(summarize_sample, samples)))

    assert np.flatnonzero(tests.overall.region_p_fwe <= 0.05).tolist() == [4]
    assert np.argmin([test.p for test in tests.against_rest]) == 1
    assert [test.p <= 0.05 for test in tests.pairs] == [True, False, True]


@pytest.mark.parametrize("n_sites", [2, 4])
def test_compare_slope_maps_matches_chi_square_for_known_white_noise(n_sites):
    """With equal, known variances, the sum of squares about the mean map is chi-square."""
    from scipy.stats import chi2

    rng = np.random.default_rng(0)
    n_regions, size = 30, 8
    maps = rng.normal(size=(n_sites, 1, n_regions * size))
    sd = np.sqrt(2 * size)
    noise = [
        SlopeNoise(np.full(n_regions, size), np.full(n_regions, sd), (draws - size) / sd)
        for draws in rng.chisquare(size, (n_sites, n_regions, 4000))
    ]

    def sum_regions(values):
        return values.reshape(n_regions, size).sum(axis=1)

    actual = compare_slope_maps(maps, noise, np.full(n_sites, np.inf), sum_regions, rng).overall

    squares = sum_regions(((maps - maps.mean(axis=0)) ** 2).sum(axis=(0, 1)))
    dof = size * (n_sites - 1)
    expected = chi2.sf(squares, dof)
    # Four standard errors of a p-value from 8,000 draws.
    assert_allclose(actual.region_p, expected, atol=0.023)
    assert actual.p == pytest.approx(chi2.sf(squares.sum(), dof * n_regions), abs=0.023)
    assert actual.region_p_fwe.min() == pytest.approx(1 - (1 - expected.min()) ** 30, abs=0.023)


@pytest.mark.parametrize("n_sites", [2, 3])
def test_compare_slope_maps_is_valid_for_many_single_columns_with_few_dof(n_sites):
    """Each variance is estimated with 10 degrees of freedom, as in a table of 20 subjects."""
    rng = np.random.default_rng(0)
    shape = n_sites, 1000
    draws = (rng.chisquare(1, (*shape, 100)) - 1) / np.sqrt(2) * 1.25

    def simulate_p():
        variances = rng.chisquare(10, shape) / 10
        noise = list(map(SlopeNoise, variances, np.sqrt(2) * variances, draws))
        maps = rng.normal(size=(n_sites, 1, shape[1]))
        return compare_slope_maps(maps, noise, np.full(n_sites, 10), np.asarray, rng).overall.p

    # 1.5 are expected. Without the correction of the mean, about 16 reject.
    assert sum(simulate_p() <= 0.05 for _ in range(30)) <= 6
