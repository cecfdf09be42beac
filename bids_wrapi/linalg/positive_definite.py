"""Functions, means and completions of symmetric positive definite matrices."""

from collections.abc import Callable

import numpy as np

from bids_wrapi.array_types import Bools, Floats


def map_eigenvalues(matrix: Floats, function: Callable[[Floats], Floats]) -> Floats:
    """Apply a function, such as the logarithm, to a symmetric matrix.

    Returns
    -------
    result : shape (n, n)
        With the eigenvectors of `matrix`, and `function` of its eigenvalues.
    """
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * function(values)) @ vectors.T


def compute_kullback_mean(mean: Floats, mean_inverse: Floats) -> Floats:
    """Compute the matrix that minimizes the symmetrized Kullback-Leibler divergence from a set.

    It is the geometric mean of the set's arithmetic and harmonic means: the solution G of
    G mean_inverse G = mean. Like the Riemannian mean it is affine equivariant, and the two are
    equal for two matrices. Unlike it, it needs no iteration.

    Parameters
    ----------
    mean, mean_inverse : shape (n, n)
        The mean of the matrices, and the mean of their inverses.
    """
    root = map_eigenvalues(mean, np.sqrt)
    return root @ map_eigenvalues(root @ mean_inverse @ root, lambda values: values**-0.5) @ root


def complete_covariance(matrix: Floats, is_known: Bools, prior: Floats) -> Floats:
    """Fill in the unknown variables of a covariance matrix, keeping it positive semi-definite.

    They get the regression on the known variables, and the residual covariance, that they have in
    `prior`.

    Parameters
    ----------
    matrix, prior : shape (n, n)
        Only the known rows and columns of `matrix` are read. `prior` is positive definite.
    is_known : shape (n,)
    """
    known = np.ix_(is_known, is_known)
    coefficients = np.linalg.solve(prior[known], prior[is_known])
    return prior + coefficients.T @ (matrix[known] - prior[known]) @ coefficients
