"""Generalized least squares with AR(1) noise, for many time series and one design."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from bids_wrapi.array_types import Bools, Floats

# The AR(1) coefficient is truncated to multiples of 1 / AR_BIN_COUNT, as nilearn does.
AR_BIN_COUNT = 100
# A block of time series has about this many values, so that it stays in cache.
BLOCK_VALUE_COUNT = 2**18
# Singular values of unit-norm columns below this are rounding errors of a text table.
RANK_TOLERANCE = 1e-6


def compute_orthonormal_basis(columns: Floats) -> Floats:
    """Return an orthonormal basis of the columns' span, whatever their units or redundancy.

    Parameters
    ----------
    columns : shape (n_volumes, n_columns)

    Returns
    -------
    basis : shape (n_volumes, rank)
    """
    norms = np.linalg.norm(columns, axis=0)
    vectors, values, _ = np.linalg.svd(columns[:, norms > 0] / norms[norms > 0], False)
    return vectors[:, values > RANK_TOLERANCE]


@dataclass(frozen=True)
class OrthonormalDesign:
    """A design matrix and its contrasts, in an orthonormal basis Q of the design's span.

    Attributes
    ----------
    basis : shape (n_volumes, rank)
    contrasts : shape (n_contrasts, rank)
        Maps the coefficients of `basis` to the contrasts of the task regressors.
    """

    basis: Floats
    contrasts: Floats

    @classmethod
    def from_columns(
        cls, task: Floats, nuisance_basis: Floats, weights: Floats
    ) -> "OrthonormalDesign":
        """Factorize a design whose `task` columns, (n_volumes, n_task), are estimable.

        `nuisance_basis` is orthonormal, and `weights` has shape (n_contrasts, n_task).
        """
        task_basis, triangle = np.linalg.qr(task - nuisance_basis @ (nuisance_basis.T @ task))
        task_contrasts = np.linalg.solve(triangle.T, weights.T).T
        contrasts = np.pad(task_contrasts, [(0, 0), (0, nuisance_basis.shape[1])])
        return cls(np.hstack([task_basis, nuisance_basis]), contrasts)


def estimate_contrasts(series: Floats, design: OrthonormalDesign, is_censored: Bools) -> Floats:
    """Estimate the contrasts of every time series, after prewhitening by its own AR(1) model.

    With the lag operator S, the whitening matrix is W = I - rho S. For the ordinary least-squares
    residuals r = y - Q Q'y, and the last rows q of Q and r_T of r, the coefficients are::

        b = Q'y + inv(Q'W'W Q) Q'W'W r
        Q'W'W Q = (1 + rho^2) I - rho Q'(S + S')Q - rho^2 q q'
        Q'W'W r = -rho Q'(S + S') r - rho^2 q r_T

    So the data are never whitened, and are read once.

    Parameters
    ----------
    series : shape (n_volumes, n_elements)
        Finite in the volumes that are not censored.
    design
        Must span a constant, and an indicator of each censored volume.
    is_censored : shape (n_volumes,)
        The values of these volumes have no effect.

    Returns
    -------
    effects : shape (n_contrasts, n_elements)
        In the units of `series`.
    """
    basis = design.basis
    n_volumes, rank = basis.shape
    neighbors = np.zeros_like(basis)  # (S + S') Q
    neighbors[1:] += basis[:-1]
    neighbors[:-1] += basis[1:]
    lagged_gram = basis.T @ neighbors
    last_gram = np.outer(basis[-1], basis[-1])

    @cache
    def solve_contrasts(rho: float) -> Floats:
        gram = (1 + rho**2) * np.eye(rank) - rho * lagged_gram - rho**2 * last_gram
        return np.linalg.solve(gram, design.contrasts.T).T

    effects = np.empty((len(design.contrasts), series.shape[1]))
    block_size = max(BLOCK_VALUE_COUNT // n_volumes, 512)
    for start in range(0, series.shape[1], block_size):
        block = slice(start, start + block_size)
        residuals = series[:, block].astype(float)
        residuals[is_censored] = 0
        coefficients = basis.T @ residuals
        residuals -= basis @ coefficients
        rho = _estimate_autocorrelation(residuals)
        gradients = -rho * (neighbors.T @ residuals) - np.outer(basis[-1], rho**2 * residuals[-1])
        block_effects = design.contrasts @ coefficients
        for value in np.unique(rho).tolist():
            columns = np.flatnonzero(rho == value)
            block_effects[:, columns] += solve_contrasts(value) @ gradients[:, columns]
        effects[:, block] = block_effects
    return effects


def _estimate_autocorrelation(residuals: Floats) -> Floats:
    """Return each column's Yule-Walker estimate of the lag-1 autocorrelation, binned."""
    n_volumes = len(residuals)
    variances = np.einsum("tv,tv->v", residuals, residuals) / n_volumes
    covariances = np.einsum("tv,tv->v", residuals[1:], residuals[:-1]) / (n_volumes - 1)
    bins = np.trunc(AR_BIN_COUNT * covariances / np.where(variances > 0, variances, np.inf))
    return np.clip(bins, 1 - AR_BIN_COUNT, AR_BIN_COUNT - 1) / AR_BIN_COUNT
