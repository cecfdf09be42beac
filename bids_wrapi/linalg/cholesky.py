"""Cholesky factors for compiled loops, where a matrix that is not positive definite is routine."""

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.runtime.jit import compile_with_numba


@compile_with_numba
def factorize_cholesky(matrix: Floats) -> int:
    """Overwrite the lower triangle of `matrix` with its Cholesky factor.

    Parameters
    ----------
    matrix : shape (n, n)
        Only the lower triangle is read.

    Returns
    -------
    n_factorized
        The number of rows factorized: n if `matrix` is positive definite. The row that fails
        keeps its Schur complement, which is not positive, on the diagonal.
    """
    last = len(matrix) - 1
    for j in range(len(matrix)):
        pivot = matrix[j, j]
        for k in range(j):
            pivot -= matrix[j, k] ** 2
        if not pivot > 0:
            matrix[j, j] = pivot
            return j
        matrix[j, j] = np.sqrt(pivot)
        scale = 1 / matrix[j, j]
        # Four rows share each pass over row j; indices past the end are clipped to the last row.
        for a in range(j + 1, len(matrix), 4):
            b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
            sum_a, sum_b, sum_c, sum_d = matrix[a, j], matrix[b, j], matrix[c, j], matrix[d, j]
            for k in range(j):
                sum_a -= matrix[a, k] * matrix[j, k]
                sum_b -= matrix[b, k] * matrix[j, k]
                sum_c -= matrix[c, k] * matrix[j, k]
                sum_d -= matrix[d, k] * matrix[j, k]
            matrix[a, j], matrix[b, j] = sum_a * scale, sum_b * scale
            matrix[c, j], matrix[d, j] = sum_c * scale, sum_d * scale
    return len(matrix)


@compile_with_numba
def solve_lower(factor: Floats, vector: Floats) -> None:
    """Overwrite `vector` with inv(L) @ vector.

    Parameters
    ----------
    factor : shape (n, n)
        L is the lower triangle of its leading (m, m) block.
    vector : shape (m,)
    """
    for i in range(len(vector)):
        remainder = vector[i]
        for k in range(i):
            remainder -= factor[i, k] * vector[k]
        vector[i] = remainder / factor[i, i]


@compile_with_numba
def solve_upper(factor: Floats, vector: Floats) -> None:
    """Overwrite `vector` with inv(L') @ vector.

    Parameters
    ----------
    factor : shape (n, n)
        L is the lower triangle of its leading (m, m) block.
    vector : shape (m,)
    """
    for i in range(len(vector) - 1, -1, -1):
        value = vector[i] / factor[i, i]
        for k in range(i):
            vector[k] -= factor[i, k] * value
        vector[i] = value


@compile_with_numba
def invert_lower(factor: Floats) -> Floats:
    """Invert a lower triangular matrix.

    Parameters
    ----------
    factor : shape (n, n)
        Only the lower triangle is read.

    Returns
    -------
    inverse : shape (n, n)
    """
    n = len(factor)
    inverse = np.zeros((n, n))
    for i in range(n):
        row = inverse[i]
        row[i] = 1 / factor[i, i]
        for j in range(i):
            weight, earlier = factor[i, j] * row[i], inverse[j]
            for k in range(j + 1):
                row[k] -= weight * earlier[k]
    return inverse


def invert_with_ridge(matrix: Floats, ridge: float) -> Floats:
    """Compute inv(matrix + ridge I) by Cholesky, in a third of the time of a general inverse.

    Parameters
    ----------
    matrix : shape (n, n)
        Positive semi-definite. Negative eigenvalues that `ridge` does not cover are rounding
        errors, and are clipped to 0.
    ridge

    Returns
    -------
    inverse : shape (n, n)
    """
    from scipy.linalg import inv

    try:
        return inv(matrix + ridge * np.eye(len(matrix)), True, False, assume_a="pos")
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(matrix)
        return (vectors / (np.maximum(values, 0) + ridge)) @ vectors.T
