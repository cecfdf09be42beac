"""The polynomial basis of a log bias field."""

import itertools

import numpy as np
from numpy.polynomial.legendre import legvander

from bids_wrapi.array_types import Floats, Ints

DEGREE = 4
_POWERS = np.array([p for p in itertools.product(range(DEGREE + 1), repeat=3) if sum(p) <= DEGREE])


class BiasBasis:
    """Products of Legendre polynomials along a scan's axes, up to a total degree of DEGREE.

    Parameters
    ----------
    shape
        The scan's shape.
    brain_voxels : shape (n_voxels,)
        Flat indices. Beyond their bounding box the polynomials are constant, not extrapolated.
    """

    def __init__(self, shape: tuple[int, ...], brain_voxels: Ints) -> None:
        self._shape = shape
        self._factors = []
        for length, indices in zip(shape, self._unravel(brain_voxels), strict=True):
            positions = np.interp(np.arange(length), [indices.min(), indices.max()], [-1, 1])
            self._factors.append(legvander(positions, DEGREE).astype(np.float32))

    def evaluate(self, voxels: Ints) -> Floats:
        """Return the basis functions at flat indices, shape (n_terms, n_voxels)."""
        axes = zip(self._factors, self._unravel(voxels), _POWERS.T, strict=True)
        x, y, z = (factor.T[:, indices][powers] for factor, indices, powers in axes)
        return x * y * z

    def compute_field(self, coefficients: Floats) -> Floats:
        """Return the exponential of the polynomial at every voxel, as a flat volume."""
        tensor = np.zeros((DEGREE + 1,) * 3, np.float32)
        tensor[tuple(_POWERS.T)] = coefficients
        x, y, z = self._factors
        log_field = np.einsum("abc,jb,kc->kja", tensor, y, z, optimize=True) @ x.T
        return np.exp(log_field, out=log_field).ravel()

    def _unravel(self, voxels: Ints) -> tuple[Ints, ...]:
        return np.unravel_index(voxels, self._shape, order="F")
