"""The difference between two groups in a response, adjusted for covariates.

The statistic is a t value with a sandwich variance. A plain difference would not be valid under
permutation if the groups differ in variance and in size, as patients and controls do. The t value
is valid only asymptotically, and rejects too often if a small group has the larger variance. A
t test with the jackknife's variance, which also gives the interval, must therefore reject too.
"""

from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.confounds.regression import ConfoundRegressor
from bids_wrapi.model_selection.conditional_permutations import generate_null_targets
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import build_null_covariates
from bids_wrapi.stats.grouping import encode_combinations
from bids_wrapi.stats.intervals import Interval
from bids_wrapi.stats.pvalues import PermutationTest

# The fraction of the group indicator's variance that the covariates must leave unexplained.
MIN_FREE_VARIANCE = 1e-6
MIN_RESIDUAL_DOF = 3


class GroupDifference(NamedTuple):
    """Class 0's mean response less class 1's, at equal covariates.

    Attributes
    ----------
    value, interval
        In the response's units.
    effect_size, effect_interval
        Cohen's d: `value` over the SD of the residuals.
    test
        Of the absolute t value, so it is two-sided.
    p
        The larger of the p-values of `test` and of the jackknife; NaN without permutations.
    """

    value: float
    interval: Interval
    effect_size: float
    effect_interval: Interval
    test: PermutationTest
    p: float


def estimate_group_difference(
    response: Floats,
    design: Design,
    extra_covariates: Floats,
    n_permutations: int,
    rng: np.random.Generator,
) -> GroupDifference | None:
    """Regress `response` on the class and the covariates, and test the class by permuting it.

    Parameters
    ----------
    response : shape (n_samples,)
    design
        Its target has two classes. Its sites and confounds are covariates, and restrict the
        permutations. Its groups are the independent units.
    extra_covariates : shape (n_samples, n_columns)
        They do not restrict the permutations.

    Returns
    -------
    difference
        None if the covariates determine the class or the response, or leave too few degrees of
        freedom.
    """
    from scipy.special import stdtr, stdtrit

    sample_count = len(response)
    groups = encode_combinations(design.groups)
    norms = np.linalg.norm(extra_covariates, axis=0)
    extra_columns = extra_covariates / np.where(norms > 0, norms, 1)
    regressor = ConfoundRegressor(
        np.hstack([build_null_covariates(design), extra_columns]), sample_count
    )
    dof = sample_count - 2 - regressor.nuisance.shape[1]
    indicator = 1.0 * (design.target == 0)
    contrast, residuals = regressor.residualize(np.array([indicator, response]))
    is_estimable = contrast.var() > MIN_FREE_VARIANCE * indicator.var()
    if dof < MIN_RESIDUAL_DOF or not is_estimable or residuals.std() <= 1e-9 * response.std():
        return None

    labels = generate_null_targets(design, np.zeros_like(groups), n_permutations, rng)
    contrasts = regressor.residualize(1.0 * (labels == 0))
    leverages = 1 / sample_count + (regressor.nuisance**2).sum(axis=1)
    slopes, standard_errors = _fit_slopes(contrasts, residuals, leverages, groups)
    value = slopes[0]
    # Satterthwaite's degrees of freedom, for equal variances: a small class has few.
    weights = np.bincount(groups, contrast**2)
    effective_dof = np.clip(weights.sum() ** 2 / (weights**2).sum() - 1, 1, dof)
    jackknife_se = _compute_jackknife_se(contrast, residuals, regressor.nuisance, groups)
    margin = stdtrit(effective_dof, 0.975) * jackknife_se
    test = PermutationTest(np.abs(slopes) / standard_errors)
    jackknife_p = 2 * stdtr(effective_dof, -abs(value) / jackknife_se)

    # Within subjects, d is relative to the spread between them too.
    between_subjects = design.fit_nuisance_regressor()
    spread = between_subjects.residualize(response - value * indicator)
    spread_dof = sample_count - 2 - between_subjects.nuisance.shape[1]
    sd = np.sqrt(spread @ spread / spread_dof)
    effect_size = value / sd
    sd_margin = stdtrit(spread_dof, 0.975) * effect_size / np.sqrt(2 * len(weights))
    effect_margin = np.hypot(margin / sd, sd_margin)
    return GroupDifference(
        value=float(value),
        interval=Interval(value - margin, value + margin),
        effect_size=float(effect_size),
        effect_interval=Interval(effect_size - effect_margin, effect_size + effect_margin),
        test=test,
        p=float(np.maximum(test.p, jackknife_p)),
    )


def _compute_jackknife_se(
    contrast: Floats, response: Floats, nuisance: Floats, groups: Ints
) -> float:
    """Return the slope's standard error from leaving out each group; HC3 for groups of one.

    `contrast` and `response` are residuals of the covariates, whose centered orthonormal basis is
    `nuisance`, shape (n_samples, rank).
    """
    sum_of_squares = contrast @ contrast
    errors = response - contrast * (contrast @ response) / sum_of_squares
    constant = np.full(len(groups), len(groups) ** -0.5)
    basis = np.column_stack([constant, nuisance, contrast / np.sqrt(sum_of_squares)])
    changes = []
    for rows in np.split(np.argsort(groups), np.cumsum(np.bincount(groups))[:-1]):
        # The ridge is for a covariate of this group alone, to which the errors are orthogonal.
        block = (1 + 1e-9) * np.eye(len(rows)) - basis[rows] @ basis[rows].T
        changes.append(contrast[rows] @ np.linalg.solve(block, errors[rows]))
    return max(float(np.linalg.norm(changes) / sum_of_squares), 1e-300)


def _fit_slopes(
    contrasts: Floats, response: Floats, leverages: Floats, groups: Ints
) -> tuple[Floats, Floats]:
    """Return the slope of `response` on each row of `contrasts`, and its standard error.

    Both are residuals of the covariates, whose `leverages` are given. The variance is HC2
    (MacKinnon and White 1985), with the samples of a group summed. It is NaN where undefined.
    """
    from scipy import sparse

    membership = sparse.csr_array((np.ones(len(groups)), (np.arange(len(groups)), groups)))
    sums_of_squares = (contrasts**2).sum(axis=1)
    sums_of_squares[sums_of_squares < 1e-12] = np.nan
    slopes = contrasts @ response / sums_of_squares
    errors = response - slopes[:, None] * contrasts
    free_fractions = np.maximum(1 - leverages - contrasts**2 / sums_of_squares[:, None], 1e-6)
    influences = (contrasts * errors / np.sqrt(free_fractions)) @ membership
    return slopes, np.maximum(np.linalg.norm(influences, axis=1), 1e-300) / sums_of_squares
