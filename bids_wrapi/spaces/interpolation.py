"""Trilinear interpolation at points in RAS mm, which have the shape (n_points, 3)."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.runtime.jit import compile_with_numba

if TYPE_CHECKING:
    from bids_wrapi.spaces.volume import VolumeSpace


def compute_grid_points(grid: VolumeSpace) -> Floats:
    """Compute the center of every voxel.

    Returns
    -------
    points : shape (grid.size, 3)
        RAS mm in float32, with the first voxel axis fastest.
    """
    return _compute_points(np.asarray(grid.affine, float), *grid.shape)


@compile_with_numba
def _compute_points(affine: Floats, nx: int, ny: int, nz: int) -> Floats:
    points = np.empty((nz, ny, nx, 3), np.float32)
    for k, j, i, axis in np.ndindex(points.shape):
        row = affine[axis]
        points[k, j, i, axis] = row[0] * i + row[1] * j + row[2] * k + row[3]
    return points.reshape(-1, 3)


@compile_with_numba
def apply_affine(points: Floats, affine: Floats) -> Floats:
    """Apply an affine transform to points.

    Parameters
    ----------
    points : shape (n_points, 3)
    affine : shape (4, 4)

    Returns
    -------
    transformed : shape (n_points, 3)
        In float32.
    """
    transformed = np.empty(points.shape, np.float32)
    for n in range(len(points)):
        for axis in range(3):
            transformed[n, axis] = _apply_row(affine[axis], points[n])
    return transformed


@compile_with_numba
def _apply_row(row: Floats, point: Floats) -> float:
    return row[0] * point[0] + row[1] * point[1] + row[2] * point[2] + row[3]


def interpolate_trilinear(
    flat: Floats, grid: VolumeSpace, points: Floats, outside: float = 0.0
) -> Floats:
    """Interpolate a volume, which as in ITK extends half a voxel past its outermost centers.

    Parameters
    ----------
    flat : shape (grid.size,)
    points : shape (n_points, 3)
    outside
        The value of points beyond the volume.

    Returns
    -------
    values : shape (n_points,)
    """
    volume = np.ascontiguousarray(flat, np.float32).reshape(grid.shape[::-1])
    return _sample_volume(volume, np.linalg.inv(grid.affine), points, outside)


@compile_with_numba
def _sample_volume(volume: Floats, to_voxels: Floats, points: Floats, outside: float) -> Floats:
    values = np.empty(len(points), np.float32)
    nz, ny, nx = volume.shape
    for n in range(len(points)):
        i, i1, u = _find_cell(to_voxels[0], points[n], nx)
        j, j1, v = _find_cell(to_voxels[1], points[n], ny)
        k, k1, w = _find_cell(to_voxels[2], points[n], nz)
        if min(i, j, k) < 0:
            values[n] = outside
            continue
        lower, upper = volume[k], volume[k1]
        below = _interpolate(lower[j], i, i1, u) * (1 - v) + _interpolate(lower[j1], i, i1, u) * v
        above = _interpolate(upper[j], i, i1, u) * (1 - v) + _interpolate(upper[j1], i, i1, u) * v
        values[n] = below * (1 - w) + above * w
    return values


@compile_with_numba
def _find_cell(row: Floats, point: Floats, length: int) -> tuple[int, int, float]:
    """Return the two voxel indices around `point` on one axis (-1 outside), and its fraction."""
    x = _apply_row(row, point)
    if not -0.5 <= x <= length - 0.5:
        return -1, -1, 0.0
    x = min(max(x, 0.0), length - 1.0)
    return int(x), min(int(x) + 1, length - 1), x - int(x)


@compile_with_numba
def _interpolate(line: Floats, first: int, second: int, fraction: float) -> float:
    return line[first] * (1 - fraction) + line[second] * fraction
