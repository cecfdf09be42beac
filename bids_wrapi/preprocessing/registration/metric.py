"""The differential operator L that maps a velocity to its momentum, and its inverse K."""

from typing import NamedTuple

import numpy as np
import scipy.fft

from bids_wrapi.array_types import Floats
from bids_wrapi.runtime.jit import compile_with_numba


class Regularization(NamedTuple):
    """The weights in <Lv, v>, the integral of the following terms, with lengths in mm.

    Attributes
    ----------
    displacement
        Of |v|^2.
    membrane
        Of |grad v|^2.
    bending
        Of |laplacian v|^2.
    divergence
        Of (div v)^2.
    """

    displacement: float = 0.0003
    membrane: float = 0.022
    bending: float = 0.015
    divergence: float = 0.035

    def scale(self, factor: float) -> "Regularization":
        """Return these weights, with those of the derivatives multiplied by `factor`."""
        return Regularization(self.displacement, *(factor * weight for weight in self[1:]))


class Metric:
    """L for periodic fields of shape (*shape, 3), by finite differences.

    At each frequency L = s I + d d', with a scalar s and the divergence's symbol d.
    """

    def __init__(self, weights: Regularization, shape: tuple[int, ...], spacing: float) -> None:
        self.shape = shape
        self.spacing = spacing
        cycles = [*map(scipy.fft.fftfreq, shape[:2]), scipy.fft.rfftfreq(shape[2])]
        angles = 2 * np.pi * np.stack(np.meshgrid(*cycles, indexing="ij")[::-1], axis=-1)
        laplacian = (2 - 2 * np.cos(angles)).sum(axis=-1) / spacing**2
        scalar = weights.displacement + (weights.membrane + weights.bending * laplacian) * laplacian
        self._scalar = scalar.astype(np.float32).ravel()
        vector = np.sqrt(weights.divergence) * np.sin(angles) / spacing
        self._vector = vector.astype(np.float32).reshape(-1, 3)
        self._squared_norm = (self._vector**2).sum(axis=1)

    def compute_momentum(self, velocity: Floats) -> Floats:
        """Return L v."""
        return self._filter(velocity, self._scalar, np.ones_like(self._scalar))

    def compute_velocity(self, momentum: Floats, shift: float = 0.0) -> Floats:
        """Return inv(L + shift I) m, by the Sherman-Morrison formula."""
        scalar = self._scalar + np.float32(shift)
        return self._filter(momentum, 1 / scalar, -1 / (scalar * (scalar + self._squared_norm)))

    def _filter(self, field: Floats, diagonal: Floats, rank_one: Floats) -> Floats:
        """Multiply each frequency of `field` by diagonal I + rank_one d d'."""
        spectrum = scipy.fft.rfftn(field, axes=(0, 1, 2))
        _multiply_spectrum(spectrum.reshape(-1, 3), diagonal, rank_one, self._vector)
        return scipy.fft.irfftn(spectrum, self.shape, axes=(0, 1, 2), overwrite_x=True)


@compile_with_numba
def _multiply_spectrum(values: Floats, diagonal: Floats, rank_one: Floats, d: Floats) -> None:
    for n in range(len(values)):
        dot = d[n, 0] * values[n, 0] + d[n, 1] * values[n, 1] + d[n, 2] * values[n, 2]
        for axis in range(3):
            values[n, axis] = diagonal[n] * values[n, axis] + (rank_one[n] * d[n, axis]) * dot
