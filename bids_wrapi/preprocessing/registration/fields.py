"""Periodic vector fields, with shape (nz, ny, nx, 3) and components in the order x, y, z."""

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.runtime.jit import compile_with_numba, inline_with_numba

# Bounds the transported momentum, so that a fold at one node does not spread over the field.
MIN_DETERMINANT = np.float32(0.1)


class GridTransfer:
    """Quadratic B-spline upsampling from a coarse periodic grid to a fine one, and its adjoint.

    The two grids have the same first node and the same period. Trilinear interpolation is not used,
    because its cells can twist and fold at their corners while the nodes stay in order.
    """

    def __init__(self, coarse_shape: tuple[int, ...], fine_shape: tuple[int, ...]) -> None:
        self._matrices = list(map(_build_spline_matrix, coarse_shape, fine_shape))

    def upsample(self, field: Floats) -> Floats:
        """Evaluate the spline with the coefficients `field`, of any number of components."""
        along_z, along_y, along_x = self._matrices
        for axis, matrix in ((2, along_x), (1, along_y), (0, along_z)):
            field = _multiply_axis(matrix, field, axis)
        return field

    def restrict(self, field: Floats) -> Floats:
        """Average a fine field around each coarse node, with the weights of `upsample`."""
        for axis, matrix in enumerate(self._matrices):
            size_ratio = np.float32(matrix.shape[1] / matrix.shape[0])
            field = _multiply_axis(size_ratio * matrix.T, field, axis)
        return field


def _build_spline_matrix(n_coarse: int, n_fine: int) -> Floats:
    """Return the weights of a periodic quadratic B-spline, shape (n_fine, n_coarse)."""
    offsets = np.arange(n_fine)[:, None] * n_coarse / n_fine - np.arange(n_coarse)
    distances = np.abs((offsets + n_coarse / 2) % n_coarse - n_coarse / 2)
    weights = np.maximum(1.5 - distances, 0) ** 2 / 2 - 1.5 * np.maximum(0.5 - distances, 0) ** 2
    return weights.astype(np.float32)


def _multiply_axis(matrix: Floats, field: Floats, axis: int) -> Floats:
    """Apply `matrix` along one spatial axis of `field`, as few large BLAS calls."""
    shape = list(field.shape)
    shape[axis] = len(matrix)
    if axis == 2:
        interleaved = np.kron(matrix.T, np.eye(shape[3], dtype=np.float32))
        return (field.reshape(-1, len(interleaved)) @ interleaved).reshape(shape)
    return (matrix @ field.reshape(*field.shape[: axis + 1], -1)).reshape(shape)


@compile_with_numba
def sample_field(field: Floats, displacement: Floats, spacing: float) -> Floats:
    """Interpolate `field` trilinearly at x + displacement(x).

    Parameters
    ----------
    field, displacement : shape (nz, ny, nx, 3)
    spacing
        The grid's spacing, in the units of `displacement`.

    Returns
    -------
    values : shape (nz, ny, nx, 3)
    """
    nz, ny, nx, _ = field.shape
    values = np.empty_like(field)
    flat = field.reshape(-1, 3)
    scale = np.float32(1 / spacing)
    for k in range(nz):
        for j in range(ny):
            for i in range(nx):
                indices, weights = _find_corners(displacement, scale, k, j, i)
                x = y = z = np.float32(0)
                for corner in range(8):
                    x += weights[corner] * flat[indices[corner], 0]
                    y += weights[corner] * flat[indices[corner], 1]
                    z += weights[corner] * flat[indices[corner], 2]
                values[k, j, i, 0] = x
                values[k, j, i, 1] = y
                values[k, j, i, 2] = z
    return values


@compile_with_numba
def transport_momentum(momentum: Floats, displacement: Floats, spacing: float) -> Floats:
    """Transport a momentum along phi = x + displacement(x), as push(inv(D phi)' m, phi).

    push is the adjoint of `sample_field`.

    Parameters
    ----------
    momentum, displacement : shape (nz, ny, nx, 3)
    spacing
        The grid's spacing, in the units of `displacement`.

    Returns
    -------
    transported : shape (nz, ny, nx, 3)
    """
    nz, ny, nx, _ = momentum.shape
    transported = np.zeros_like(momentum)
    flat = transported.reshape(-1, 3)
    scale = np.float32(1 / spacing)
    half = np.float32(0.5 / spacing)
    one = np.float32(1)
    u = displacement
    for k in range(nz):
        k1 = (k + 1) % nz
        for j in range(ny):
            j1 = (j + 1) % ny
            for i in range(nx):
                i1 = i + 1 if i + 1 < nx else 0
                # The columns a, b and c of D phi, by central differences. Index -1 wraps around.
                a0 = (u[k, j, i1, 0] - u[k, j, i - 1, 0]) * half + one
                a1 = (u[k, j, i1, 1] - u[k, j, i - 1, 1]) * half
                a2 = (u[k, j, i1, 2] - u[k, j, i - 1, 2]) * half
                b0 = (u[k, j1, i, 0] - u[k, j - 1, i, 0]) * half
                b1 = (u[k, j1, i, 1] - u[k, j - 1, i, 1]) * half + one
                b2 = (u[k, j1, i, 2] - u[k, j - 1, i, 2]) * half
                c0 = (u[k1, j, i, 0] - u[k - 1, j, i, 0]) * half
                c1 = (u[k1, j, i, 1] - u[k - 1, j, i, 1]) * half
                c2 = (u[k1, j, i, 2] - u[k - 1, j, i, 2]) * half + one
                # inv(D phi)' has the columns b x c, c x a and a x b, over the determinant.
                bc0, bc1, bc2 = b1 * c2 - b2 * c1, b2 * c0 - b0 * c2, b0 * c1 - b1 * c0
                inverse = one / max(abs(a0 * bc0 + a1 * bc1 + a2 * bc2), MIN_DETERMINANT)
                p = momentum[k, j, i, 0] * inverse
                q = momentum[k, j, i, 1] * inverse
                r = momentum[k, j, i, 2] * inverse
                x = p * bc0 + q * (c1 * a2 - c2 * a1) + r * (a1 * b2 - a2 * b1)
                y = p * bc1 + q * (c2 * a0 - c0 * a2) + r * (a2 * b0 - a0 * b2)
                z = p * bc2 + q * (c0 * a1 - c1 * a0) + r * (a0 * b1 - a1 * b0)
                indices, weights = _find_corners(displacement, scale, k, j, i)
                for corner in range(8):
                    flat[indices[corner], 0] += weights[corner] * x
                    flat[indices[corner], 1] += weights[corner] * y
                    flat[indices[corner], 2] += weights[corner] * z
    return transported


@inline_with_numba
def _find_corners(
    displacement: Floats, scale: np.float32, k: int, j: int, i: int
) -> tuple[tuple[np.uint64, ...], tuple[float, ...]]:
    """Return the flat indices and weights of the 8 nodes around the displaced node (k, j, i)."""
    nz, ny, nx, _ = displacement.shape
    x0, x1, u0, u1 = _find_cell(i, displacement[k, j, i, 0] * scale, nx)
    y0, y1, v0, v1 = _find_cell(j, displacement[k, j, i, 1] * scale, ny)
    z0, z1, w0, w1 = _find_cell(k, displacement[k, j, i, 2] * scale, nz)
    a, b, c, d = (z0 * ny + y0) * nx, (z0 * ny + y1) * nx, (z1 * ny + y0) * nx, (z1 * ny + y1) * nx
    p, q, r, s = w0 * v0, w0 * v1, w1 * v0, w1 * v1
    index = np.uint64  # numba tests a signed index for wraparound at every use
    below = index(a + x0), index(a + x1), index(b + x0), index(b + x1)
    above = index(c + x0), index(c + x1), index(d + x0), index(d + x1)
    indices = below + above
    return indices, (p * u0, p * u1, q * u0, q * u1, r * u0, r * u1, s * u0, s * u1)


@compile_with_numba
def _find_cell(index: int, offset: float, length: int) -> tuple[int, int, float, float]:
    """Return the two nodes around `index + offset` on a periodic axis, and their weights."""
    floor = np.floor(offset)
    first = index + int(floor)
    if not 0 <= first < length:  # also keeps the index in range if `offset` is not finite
        first %= length
    fraction = offset - floor
    return first, first + 1 if first + 1 < length else 0, np.float32(1) - fraction, fraction


def invert_displacement(
    displacement: Floats, spacing: float, initial: Floats | None = None
) -> Floats:
    """Invert phi = x + displacement(x).

    Each iteration replaces the inverse psi by psi(x - e), with the error e = phi(psi) - x. This is
    Newton's method, in which psi's derivative approximates inv(D phi).

    Parameters
    ----------
    displacement : shape (nz, ny, nx, 3)
    spacing
        The grid's spacing, in the units of `displacement`.
    initial : shape (nz, ny, nx, 3)
        A close estimate of the result, which is then refined by two iterations.

    Returns
    -------
    inverse : shape (nz, ny, nx, 3)
    """
    # From the identity, the first steps are damped.
    step_sizes = (0.5, 0.5, 1, 1, 1, 1) if initial is None else (1, 1)
    inverse = np.zeros_like(displacement) if initial is None else initial
    for step_size in step_sizes:
        error = inverse + sample_field(displacement, inverse, spacing)
        step = error * np.float32(-step_size)
        inverse = step + sample_field(inverse, step, spacing)
    return inverse
