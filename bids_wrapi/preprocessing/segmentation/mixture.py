"""A Gaussian mixture of T1w intensities, with spatial priors and a multiplicative bias field.

After Ashburner and Friston (2005). The classes are gray matter, white matter, CSF and non-brain.
Each tissue is one Gaussian, and the three share a variance. Non-brain is a mixture of four.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats

GM, WM, CSF, NONBRAIN = range(4)
# The class of each Gaussian, and its initial parameters in units of white matter's intensity.
CLASSES = np.array([GM, WM, CSF, NONBRAIN, NONBRAIN, NONBRAIN, NONBRAIN])
INITIAL_MEANS = np.array([0.7, 1.0, 0.3, 0.05, 0.3, 0.7, 1.3], np.float32)
INITIAL_SDS = np.array([0.1, 0.1, 0.1, 0.05, 0.15, 0.2, 0.4], np.float32)
INITIAL_WEIGHTS = np.array([1, 1, 1, 0.25, 0.25, 0.25, 0.25], np.float32)
# Keeps a Gaussian from collapsing on a constant background.
MIN_SD = 0.02
BIAS_RIDGE = 1e-4
# Multiplies the prior of non-brain, whose intensities include those of the cortex's outer voxels.
NONBRAIN_WEIGHT = 0.4


class Boundary(NamedTuple):
    """The log odds of a tissue against gray matter, as a linear function of intensity.

    Attributes
    ----------
    position, width
        Where the odds are even, and the change that multiplies them by e. Both are fractions of
        the way from gray matter's mean to the tissue's.
    prior_exponent
        The weight of the log prior odds.
    """

    position: float
    width: float
    prior_exponent: float


# Most CSF voxels are partial volumes, so its mean lies near the boundary with gray matter.
BOUNDARIES = {WM: Boundary(0.42, 0.2, 0.75), CSF: Boundary(0.8, 0.12, 0.5)}


class Voxels(NamedTuple):
    """The voxels that a mixture is fitted to.

    Attributes
    ----------
    intensities : shape (n_voxels,)
    priors : shape (4, n_voxels)
    basis : shape (n_terms, n_voxels)
        The basis functions of the log bias field. The first is the constant 1.
    """

    intensities: Floats
    priors: Floats
    basis: Floats


@dataclass(frozen=True)
class Mixture:
    """The parameters of the intensities after division by the bias field, which sets WM to 1.

    Attributes
    ----------
    means, sds, weights : shape (7,)
        Of the Gaussians. The weights sum to 1 within each class.
    bias : shape (n_terms,)
        The coefficients of the log bias field.
    """

    means: Floats
    sds: Floats
    weights: Floats
    bias: Floats

    @property
    def contrast_to_noise(self) -> float:
        """The difference between white and gray matter's means, in standard deviations."""
        return float((self.means[WM] - self.means[GM]) / self.sds[GM])

    def compute_posteriors(self, corrected: Floats, priors: Floats) -> Floats:
        """Return each Gaussian's posterior at bias-corrected intensities, shape (7, n_voxels)."""
        values = np.square((corrected - self.means[:, None]) / self.sds[:, None])
        # The cap keeps an outlier's likelihoods from all underflowing to 0.
        values = np.exp(-0.5 * np.minimum(values, 100))
        values *= (self.weights / self.sds)[:, None]
        values *= priors[CLASSES]
        return values / values.sum(axis=0)

    def compute_tissues(self, corrected: Floats, priors: Floats) -> Floats:
        """Return GM, WM and CSF probabilities, shape (3, n_voxels).

        The posteriors decide between brain and non-brain. Within the brain they would saturate,
        and follow the priors wherever contrast is low, which hides shape from a registration. So
        the tissues are divided by the logistic functions of `BOUNDARIES`.
        """
        weighted_priors = priors * np.array([1, 1, 1, NONBRAIN_WEIGHT], np.float32)[:, None]
        brain = self.compute_posteriors(corrected, weighted_priors)[:NONBRAIN].sum(axis=0)
        log_priors = np.log(priors + 1e-9)
        odds = np.ones((3, len(corrected)), np.float32)
        for tissue, boundary in BOUNDARIES.items():
            fraction = (corrected - self.means[GM]) / (self.means[tissue] - self.means[GM])
            log_odds = (fraction - boundary.position) / boundary.width
            log_odds += boundary.prior_exponent * (log_priors[tissue] - log_priors[GM])
            odds[tissue] = np.exp(log_odds.clip(-30, 30))
        return odds * (brain / odds.sum(axis=0))


def initialize_mixture(voxels: Voxels) -> Mixture:
    """Estimate the bias field by a robust regression on the intensities that the priors predict.

    Returns
    -------
    mixture
        With the initial Gaussians.
    """
    tissue_priors = voxels.priors[:NONBRAIN]
    expected = INITIAL_MEANS[:NONBRAIN] @ tissue_priors + 1e-3
    log_ratios = _compute_log(voxels.intensities) - np.log(expected)
    weights = (tissue_priors[GM] + tissue_priors[WM]) ** 4
    bias = _fit_bias(voxels.basis, log_ratios, weights)
    for _ in range(3):
        residuals = (log_ratios - bias @ voxels.basis) / 0.2
        bias = _fit_bias(voxels.basis, log_ratios, weights / (1 + residuals**2) ** 2)
    return Mixture(INITIAL_MEANS, INITIAL_SDS, INITIAL_WEIGHTS, bias)


def fit_mixture(mixture: Mixture, voxels: Voxels, n_iterations: int) -> Mixture:
    """Fit the Gaussians and the bias field by expectation-maximization.

    Parameters
    ----------
    mixture
        The starting point.
    """
    log_intensities = _compute_log(voxels.intensities)
    for _ in range(n_iterations):
        corrected = voxels.intensities * np.exp(-mixture.bias @ voxels.basis)
        posteriors = mixture.compute_posteriors(corrected, voxels.priors)
        mixture = _update_gaussians(mixture, corrected, posteriors)
        # With one variance, the precision of a log intensity is proportional to its mean squared.
        means = np.maximum(mixture.means[:CSF], MIN_SD)
        weights = means**2 @ posteriors[:CSF] + 1e-12
        expected = (means**2 * np.log(means)) @ posteriors[:CSF] / weights
        bias = _fit_bias(voxels.basis, log_intensities - expected, weights)
        mixture = replace(mixture, bias=bias)
    return mixture


def _update_gaussians(mixture: Mixture, corrected: Floats, posteriors: Floats) -> Mixture:
    """Run the M step, and rescale the result so that white matter's mean is 1."""
    moments = np.array([np.ones_like(corrected), corrected, corrected**2], float)
    counts, sums, squares = moments @ posteriors.T + 1e-6
    means = sums / counts
    errors = squares - means * sums
    variances = errors / counts
    variances[:NONBRAIN] = errors[:NONBRAIN].sum() / counts[:NONBRAIN].sum()
    sds = np.sqrt(np.maximum(variances / means[WM] ** 2, MIN_SD**2))
    weights = counts / np.bincount(CLASSES, counts)[CLASSES]
    parameters = np.array([means / means[WM], sds, weights], np.float32)
    return Mixture(parameters[0], parameters[1], parameters[2], mixture.bias)


def _fit_bias(basis: Floats, log_ratios: Floats, weights: Floats) -> Floats:
    """Return the weighted ridge coefficients, with the constant unpenalized."""
    weighted = basis * weights
    gram = (weighted @ basis.T).astype(float)
    gram[1:, 1:] += BIAS_RIDGE * gram[0, 0] * np.eye(len(gram) - 1)
    return np.linalg.lstsq(gram, weighted @ log_ratios)[0].astype(np.float32)


def _compute_log(intensities: Floats) -> Floats:
    return np.log(np.maximum(intensities, 1e-3 * intensities.mean() + 1e-30))
