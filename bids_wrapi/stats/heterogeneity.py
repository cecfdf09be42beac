"""Tests of a difference between independent sites' slopes, and their meta-analysis.

Both tests compare all sites, each site with the rest, and each pair. Their comparisons have no
joint null distribution, so each family is corrected by Bonferroni's method.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.stats.slopes import RegionalSlopes, SlopeNoise

# Sums the columns of a map (n_columns,) within each region.
RegionSum = Callable[[Floats], Floats]
MAX_NULL_COUNT = 10_000


class DifferenceTest(NamedTuple):
    """One comparison of sites.

    Attributes
    ----------
    p
        Over all regions.
    z, region_p, region_p_fwe : shape (n_regions,)
        `region_p_fwe` is corrected over this comparison's regions.
    """

    p: float
    z: Floats
    region_p: Floats
    region_p_fwe: Floats


class DifferenceTests(NamedTuple):
    """The comparisons of all sites, of each with the rest, and of each pair in lexical order."""

    overall: DifferenceTest
    against_rest: list[DifferenceTest]
    pairs: list[DifferenceTest]


class MetaAnalysis(NamedTuple):
    """The sites' weighted mean slope and its heterogeneity, each of shape (n_effects, n_regions).

    Attributes
    ----------
    slope, low, high, t, p
        The mean, its 95% interval, and its two-sided test against 0.
    tau, i_squared
        The standard deviation of the sites' true slopes (DerSimonian and Laird 1986), and the
        fraction of the slopes' variance that it explains (Higgins and Thompson 2002).
    p_heterogeneity
        Of Welch's ANOVA.
    """

    slope: Floats
    low: Floats
    high: Floats
    t: Floats
    p: Floats
    tau: Floats
    i_squared: Floats
    p_heterogeneity: Floats


def compare_regional_slopes(sites: Sequence[RegionalSlopes]) -> DifferenceTests:
    """Test the slopes of the regions' means by Welch's ANOVA, and combine the regions by Simes.

    Parameters
    ----------
    sites
        Two or more, with positive variances.
    """
    against_rest = [
        _test_regions([site, _average_slopes([*sites[:index], *sites[index + 1 :]])])
        for index, site in enumerate(sites)
    ]
    pairs = [_test_regions(pair) for pair in combinations(sites, 2)]
    return DifferenceTests(_test_regions(sites), against_rest, pairs)


def compare_slope_maps(
    maps: Floats,
    noise: Sequence[SlopeNoise],
    dof: Floats,
    sum_regions: RegionSum,
    rng: np.random.Generator,
) -> DifferenceTests:
    """Test the squared distance between the sites' slope maps in each region.

    For a positive semidefinite H whose rows sum to 0, the statistic is::

        D = sum_st H_st <b_s, b_t> - sum_s H_ss bias_s

    Its null distribution is sum_k lambda_k draw_k, with lambda the eigenvalues of
    H_st sqrt(sd_s sd_t) and the draws sampled from all sites. D / |lambda| is averaged over the
    regions for the overall test, and maximized for the family-wise one.

    The estimates of bias and sd are correlated, which gives D / |lambda| a positive mean that many
    small regions would accumulate. For one site it is skewness / (2 (dof - 2)). The overall test
    subtracts it.

    Parameters
    ----------
    maps : shape (n_sites, n_outputs, n_columns)
    noise
        Of each site, with positive `sd`. It may cover more columns, which is conservative.
    dof : shape (n_sites,)
        Satterthwaite's degrees of freedom of each site's slopes.
    """
    bias = np.array([site.bias for site in noise])
    sd = np.array([site.sd for site in noise])
    pool = np.hstack([site.draws for site in noise])
    weights = _compute_precision_weights(sd)
    rank_one_null = _NullDistribution(pool)

    def compute_ratio_bias(matrix: Floats) -> float:
        """Return the null mean of D / |lambda| for H = `matrix`, by the delta method."""
        sites = np.flatnonzero(matrix.diagonal())
        block = matrix[np.ix_(sites, sites)]
        squares = sd[sites] * (block**2 @ sd[sites])
        factors = block.diagonal() / (2 * np.maximum(dof[sites] - 2, 1))
        by_region = factors @ (sd[sites] * squares) / squares.sum(axis=0) ** 1.5
        return float(np.mean(by_region * rank_one_null.skewness[:, 0]))

    def sum_squares(contrast: Floats) -> Floats:
        sites = np.flatnonzero(contrast)
        return sum_regions(np.square(sum(contrast[site] * maps[site] for site in sites)).sum(0))

    def test_contrast(contrast: Floats) -> DifferenceTest:
        statistic = sum_squares(contrast) - contrast**2 @ bias
        offset = compute_ratio_bias(np.outer(contrast, contrast))
        return rank_one_null.test(statistic / (contrast**2 @ sd), offset)

    identity = np.eye(len(noise))
    pairs = [test_contrast(a - b) for a, b in combinations(identity, 2)]
    if len(pairs) == 1:
        return DifferenceTests(pairs[0], [pairs[0], pairs[0]], pairs)
    deviations = identity - weights
    against_rest = list(map(test_contrast, deviations))

    matrix = np.diag(weights) - np.outer(weights, weights)
    statistic = weights @ list(map(sum_squares, deviations)) - matrix.diagonal() @ bias
    roots = np.sqrt(sd.T)
    eigenvalues = np.linalg.eigvalsh(roots[:, :, None] * matrix * roots[:, None, :])[:, 1:]
    scale = np.linalg.norm(eigenvalues, axis=1)
    null = np.zeros((len(pool), min(pool.shape[1], MAX_NULL_COUNT)))
    for factors in eigenvalues.T / scale:
        null += factors[:, None] * pool[:, rng.permutation(pool.shape[1])[: null.shape[1]]]
    overall = _NullDistribution(null).test(statistic / scale, compute_ratio_bias(matrix))
    return DifferenceTests(overall, against_rest, pairs)


def compute_meta_analysis(sites: Sequence[RegionalSlopes]) -> MetaAnalysis:
    """Average the sites' regional slopes, and estimate their heterogeneity.

    The interval is for the weighted mean of these sites' true slopes, which need not be equal.

    Parameters
    ----------
    sites
        Two or more, with positive variances.
    """
    from scipy.special import stdtr

    mean = _average_slopes(sites)
    t = mean.slope / np.sqrt(mean.variance)
    margin = compute_margin(mean)
    precision, cochran_q = _compute_cochran_q(sites)
    excess = np.maximum(cochran_q - (len(sites) - 1), 0)
    total = precision.sum(axis=0)
    return MetaAnalysis(
        slope=mean.slope,
        low=mean.slope - margin,
        high=mean.slope + margin,
        t=t,
        p=2 * stdtr(mean.dof[:, None], -np.abs(t)),
        tau=np.sqrt(excess / (total - (precision**2).sum(axis=0) / total)),
        i_squared=excess / (excess + len(sites) - 1),
        p_heterogeneity=compute_welch_p(sites),
    )


def compute_margin(slopes: RegionalSlopes) -> Floats:
    """Compute the half-width of each slope's 95% interval.

    Returns
    -------
    margin : shape (n_effects, n_regions)
    """
    from scipy.special import stdtrit

    return stdtrit(slopes.dof[:, None], 0.975) * np.sqrt(slopes.variance)


def compute_welch_p(sites: Sequence[RegionalSlopes]) -> Floats:
    """Test the equality of the sites' slopes by the ANOVA of Welch (1951).

    Its degrees of freedom rise where a small site's variance is underestimated, which makes the far
    tail liberal. They are therefore limited to their harmonic mean over the regions.

    Returns
    -------
    p : shape (n_effects, n_regions)
    """
    from scipy.special import fdtrc

    count = len(sites)
    precision, cochran_q = _compute_cochran_q(sites)
    dof = np.array([site.dof for site in sites])[..., None]
    correction = ((1 - precision / precision.sum(axis=0)) ** 2 / dof).sum(axis=0) / (count**2 - 1)
    correction = np.maximum(correction, correction.mean(axis=1, keepdims=True))
    statistic = cochran_q / (count - 1) / (1 + 2 * (count - 2) * correction)
    return fdtrc(count - 1, 1 / (3 * correction), statistic)


class _NullDistribution:
    """Null draws (n_regions, n_draws) of a standardized statistic in each region."""

    def __init__(self, draws: Floats) -> None:
        centered = draws - draws.mean(axis=1, keepdims=True)
        skewness = (centered**2 * centered).mean(axis=1) / centered.std(axis=1) ** 3
        self.skewness = np.clip(skewness, 0.01, 3)[:, None]
        self._draws = draws
        self._means = draws.mean(axis=0)
        self._maxima = self._normalize(draws).max(axis=0)

    def test(self, statistic: Floats, offset: float) -> DifferenceTest:
        """Compare `statistic` (n_regions,), and its mean less `offset`, with the draws."""
        z = self._normalize(statistic[:, None])
        return DifferenceTest(
            p=float(_compute_tail_p(self._means, statistic.mean() - offset)),
            z=z[:, 0],
            region_p=_compute_tail_p(self._draws, statistic[:, None]),
            region_p_fwe=_compute_tail_p(self._maxima, z),
        )

    def _normalize(self, values: Floats) -> Floats:
        """Apply the Wilson-Hilferty transform, so that small regions do not dominate a maximum."""
        skewness = self.skewness.astype(float)
        return 6 / skewness * (np.cbrt(1 + skewness * values / 2) - 1) + skewness / 6


def _compute_tail_p(null: Floats, observed: Floats | float) -> Floats:
    """Compute (1 + draws at least as large) / (1 + draws), along the last axis."""
    return (1 + (null >= observed).sum(axis=-1)) / (1 + null.shape[-1])


def _compute_precision_weights(variances: Floats) -> Floats:
    """Weight the sites (first axis) by their geometric mean precision, which has no unit."""
    logs = np.log(variances).reshape(len(variances), -1).mean(axis=1)
    weights = np.exp(logs.min() - logs)
    return weights / weights.sum()


def _compute_cochran_q(sites: Sequence[RegionalSlopes]) -> tuple[Floats, Floats]:
    """Return the precisions (n_sites, n_effects, n_regions), and Cochran's Q over the sites."""
    slopes = np.array([site.slope for site in sites])
    precision = 1 / np.array([site.variance for site in sites])
    mean = np.average(slopes, axis=0, weights=precision)
    return precision, (precision * (slopes - mean) ** 2).sum(axis=0)


def _average_slopes(sites: Sequence[RegionalSlopes]) -> RegionalSlopes:
    """Average the slopes with one weight per site; a region's own precision is too noisy."""
    slopes, variances, dof = map(np.array, zip(*sites, strict=True))
    weights = _compute_precision_weights(variances)
    parts = weights[:, None, None] ** 2 * variances
    variance = parts.sum(axis=0)
    # Satterthwaite's approximation, with each site's mean fraction of the variance.
    mean_dof = 1 / ((parts / variance).mean(axis=2) ** 2 / dof).sum(axis=0)
    return RegionalSlopes(np.tensordot(weights, slopes, axes=1), variance, mean_dof)


def _test_regions(sites: Sequence[RegionalSlopes]) -> DifferenceTest:
    from scipy.special import ndtri

    p = compute_welch_p(sites)
    simes = (np.sort(p, axis=None) * p.size / np.arange(1, p.size + 1)).min()
    region_p = np.minimum(p.min(axis=0) * len(p), 1)
    z = -ndtri(np.clip(region_p, 1e-300, 1 - 1e-3))
    return DifferenceTest(float(simes), z, region_p, np.minimum(region_p * len(region_p), 1))
