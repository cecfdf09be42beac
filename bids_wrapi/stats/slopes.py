"""A site's regression slopes, with the estimates of their error that other sites' tests need.

A slope is c'X for maps X, and M is the residual projector. No estimate assumes that the subjects
have equal noise. The samples of one subject or family are first reduced to one row, their
combination with the weights in c, so that the rows are independent.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.stats.grouping import subtract_group_means

DRAW_COUNT = 1000
# The floor on the diagonal of M, which is 0 for a row that the confounds explain exactly.
MIN_RESIDUAL_LEVERAGE = 1e-8
# An sd below this fraction of the bias is rounding error, as where only one subject has a lesion.
MIN_RELATIVE_SD = 1e-5
# A target with more than this fraction of its variance within groups is estimated within them.
MIN_WITHIN_FRACTION = 0.75


class RegionalSlopes(NamedTuple):
    """The slopes of the regions' mean values on the target.

    Attributes
    ----------
    slope, variance : shape (n_effects, n_regions)
        An effect is one output and one component. Both are 0 in a region without elements.
    dof : shape (n_effects,)
        The degrees of freedom of `variance`.
    """

    slope: Floats
    variance: Floats
    dof: Floats


class SlopeNoise(NamedTuple):
    """The distribution of a slope map's squared error, summed within each region.

    Attributes
    ----------
    bias : shape (n_regions,)
        An unbiased estimate of that sum's mean.
    sd : shape (n_regions,)
        The standard deviation of the sum less `bias`; 0 where it cannot be estimated.
    draws : shape (n_regions, DRAW_COUNT)
        Draws of (sum - `bias`) / `sd`, which preserve the correlation between regions.
    """

    bias: Floats
    sd: Floats
    draws: Floats


class SlopeEstimator:
    """The least-squares estimator of one contrast, on one independent row per group.

    Parameters
    ----------
    coefficients : shape (n_samples,)
        The vector c.
    basis : shape (n_samples, rank)
        An orthonormal basis of the design, which spans c.
    groups : shape (n_samples,)
        Consecutive codes from 0.

    Attributes
    ----------
    coefficients
    weights : shape (n_groups,)
        The coefficient of each group's row.
    dof
        The residual degrees of freedom.
    """

    def __init__(self, coefficients: Floats, basis: Floats, groups: Ints) -> None:
        from scipy.sparse import csr_array

        self.coefficients = coefficients
        self.weights = np.sqrt(np.bincount(groups, coefficients**2))
        # A group without weight in the slope gets a row of zeros.
        has_weight = self.weights > 1e-9 * self.weights.max()
        parts = coefficients / np.where(has_weight, self.weights, np.inf)[groups]
        self._reduction = csr_array((parts, (groups, np.arange(len(groups)))))
        vectors, norms, _ = np.linalg.svd(self._reduction @ basis, full_matrices=False)
        self._basis = vectors[:, norms > 1e-8]
        self._diagonal = np.maximum(1 - (self._basis**2).sum(axis=1), MIN_RESIDUAL_LEVERAGE)
        self.dof = int(has_weight.sum()) - self._basis.shape[1]

    def compute_residuals(self, maps: Floats) -> Floats:
        """Convert maps (n_samples, n_columns) to the groups' residuals (n_groups, n_columns)."""
        return self._residualize(self._reduction @ maps)

    def estimate_variance(self, maps: Floats) -> tuple[Floats, float]:
        """Return the HC2 variance of each column's slope, and Satterthwaite's degrees of freedom.

        `maps` has shape (n_samples, n_columns).
        """
        factors = self.weights**2 / self._diagonal
        dof = (self.weights @ self.weights) ** 2 / (factors @ self._square_projector() @ factors)
        return factors @ self.compute_residuals(maps) ** 2, float(dof)

    def decompose_error(self, gram: Floats) -> tuple[float, Floats]:
        """Estimate a region's squared slope error from its residuals' Gram matrix.

        Returns the unbiased estimate t = u'diag(gram), with u = inv(M∘M) c², and the matrix P,
        (n_groups, n_groups), whose quadratic form in random signs mimics the squared error less t.
        """
        # Residualization gives the off-diagonal products a mean, which is removed.
        variances = self._inverse_squared_projector @ gram.diagonal()
        centered = gram - self._project_diagonal(variances)
        return float(self.weights**2 @ variances), self._pair_weights * centered

    @cached_property
    def _inverse_squared_projector(self) -> Floats:
        """The pseudoinverse of M∘M, which maps squared residuals to unbiased variances."""
        return np.linalg.pinv(self._square_projector(), rcond=1e-10, hermitian=True)

    @cached_property
    def _pair_weights(self) -> Floats:
        """A / (M_ii M_kk), where A = cc' - M diag(u) M has a zero diagonal."""
        factors = self._inverse_squared_projector @ self.weights**2
        pairs = np.outer(self.weights, self.weights) - self._project_diagonal(factors)
        np.fill_diagonal(pairs, 0)
        return pairs / np.outer(self._diagonal, self._diagonal)

    def _residualize(self, rows: Floats) -> Floats:
        return rows - self._basis @ (self._basis.T @ rows)

    def _project_diagonal(self, values: Floats) -> Floats:
        """Compute M diag(values) M."""
        return self._residualize(self._residualize(np.diag(values)).T)

    def _square_projector(self) -> Floats:
        """Compute M∘M."""
        return (np.eye(len(self._basis)) - self._basis @ self._basis.T) ** 2


def build_slope_estimators(
    target: Floats, n_classes: int, nuisance: Floats, groups: Ints
) -> list[SlopeEstimator]:
    """Build the estimator of each output's slope.

    A class's slope is its mean less the unweighted mean of the other classes, so that it does not
    depend on a site's class proportions. A target that varies mostly within groups, such as a
    condition, is estimated within them: otherwise a subject who lacks a condition would add an
    error that the residuals do not show.

    Parameters
    ----------
    target, groups : shape (n_samples,)
    n_classes
        0 for a numeric target.
    nuisance : shape (n_samples, rank)
        An orthonormal basis of the centered confounds.

    Returns
    -------
    estimators
        One for each output: one for a number or two classes. Empty if a slope is not estimable.
    """
    columns = target[:, None]
    contrasts = np.ones((1, 1))
    if n_classes:
        columns = 1.0 * (columns == np.arange(n_classes))
        contrasts = (n_classes * np.eye(n_classes) - 1) / (n_classes - 1)
        contrasts = contrasts[: n_classes if n_classes > 2 else 1]
    null_basis = np.column_stack([np.full(len(target), len(target) ** -0.5), nuisance])
    residuals = columns - null_basis @ (null_basis.T @ columns)
    codes = np.unique(groups, return_inverse=True)[1]
    within = _center_groups(residuals, codes)
    if np.sum(within**2) > MIN_WITHIN_FRACTION * np.sum(residuals**2):
        vectors, norms, _ = np.linalg.svd(_center_groups(null_basis, codes), full_matrices=False)
        null_basis = vectors[:, norms > 1e-8]
        residuals = within - null_basis @ (null_basis.T @ within)
    vectors, norms, directions = np.linalg.svd(residuals, full_matrices=False)
    rank = max(n_classes - 1, 1)
    if norms[rank - 1] <= 1e-9 * np.linalg.norm(columns):
        return []
    coefficients = contrasts @ (directions[:rank].T / norms[:rank]) @ vectors[:, :rank].T
    basis = np.hstack([null_basis, vectors[:, :rank]])
    return [SlopeEstimator(row, basis, codes) for row in coefficients]


def estimate_regional_slopes(estimators: Sequence[SlopeEstimator], means: Floats) -> RegionalSlopes:
    """Regress the regions' mean values on the target.

    Parameters
    ----------
    estimators
        One for each output.
    means : shape (n_samples, n_components, n_regions)
        Centered over the samples.
    """
    rows = [
        (estimator.coefficients @ component, *estimator.estimate_variance(component))
        for estimator in estimators
        for component in means.swapaxes(0, 1)
    ]
    return RegionalSlopes(*map(np.array, zip(*rows, strict=True)))


def estimate_slope_noise(
    estimators: Sequence[SlopeEstimator], grams: Floats, seed: int
) -> SlopeNoise:
    """Estimate the distribution of the slope maps' squared error in each region.

    Parameters
    ----------
    estimators
        One for each output. The outputs' errors are summed.
    grams : shape (n_regions, n_outputs, n_groups, n_groups)
        The Gram matrices of `compute_residuals` over each region's columns.
    seed
        The same for all regions. It must be secret: with it, the draws are equations for `grams`.
    """
    rng = np.random.default_rng(seed)
    shape = DRAW_COUNT, grams.shape[-1]
    signs = rng.standard_normal(shape, np.float32)
    # These multipliers give each draw the sampling error of `sd`.
    multipliers = rng.standard_exponential(shape, np.float32)
    bias, sd = np.zeros((2, len(grams)))
    draws = np.zeros((len(grams), DRAW_COUNT), np.float32)
    for region, by_output in enumerate(grams):
        parts = map(SlopeEstimator.decompose_error, estimators, by_output)
        biases, matrices = zip(*parts, strict=True)
        matrix = np.sum(matrices, axis=0)
        bias[region] = sum(biases)
        region_sd = np.sqrt(2 * np.vdot(matrix, matrix))
        if region_sd > MIN_RELATIVE_SD * abs(bias[region]):
            sd[region] = region_sd
            matrix = (matrix / region_sd).astype(np.float32)
            variances = 2 * np.vecdot(multipliers @ matrix**2, multipliers)
            draws[region] = np.vecdot(signs @ matrix, signs) / np.sqrt(variances)
    return SlopeNoise(bias, sd, draws)


def _center_groups(columns: Floats, groups: Ints) -> Floats:
    return np.column_stack([subtract_group_means(column, groups) for column in columns.T])
