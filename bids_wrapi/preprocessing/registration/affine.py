"""Affine alignment of a T1w scan with the MNI template, with or without a skull."""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from nibabel.affines import from_matvec
from scipy.spatial.transform import Rotation

from bids_wrapi.array_types import Floats
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.spaces.interpolation import apply_affine, interpolate_trilinear
from bids_wrapi.spaces.volume import FWHM_PER_SIGMA, VolumeSpace

# The template is compared this far beyond its brain, where a T1w scan is dark.
MARGIN_MM = 4.0
# The centroid of the top HEAD_HEIGHT_MM of a head is near this point of the template.
HEAD_HEIGHT_MM = 130.0
HEAD_CENTER = np.array([0.0, -18.0, 16.0])
# A head's size relative to the template's, along its principal axes.
SCALE_RANGE = (0.55, 1.25)
MIN_INSIDE_FRACTION = 0.3
# Rotations in degrees about x, y and z. A turned pose fits a scan whose header has wrong axes.
UPRIGHT_POSES = [(pitch, 0, 0) for pitch in (-15, 0, 15, 30)]
TILTED_POSES = list(itertools.product((-45, -20, 5, 30, 55), (-30, 0, 30), (-30, 0, 30)))
TURNED_POSES = list(itertools.product((-90, 0, 20, 90, 180), (0, 90), (0, 90, 180, 270)))
# Below this correlation, the search continues from the tilted and the turned poses.
MIN_CONFIDENT_CORRELATION = 0.8


class Alignment(NamedTuple):
    """A (4, 4) affine from template mm to scan mm, and the correlation that it attains."""

    affine: Floats
    correlation: float


class _Level(NamedTuple):
    """A smoothed template at sample points, and the scan smoothed alike."""

    points: Floats
    template: Floats
    image: Floats
    gradients: list[Floats]
    grid: VolumeSpace


def align_with_mni(values: Floats, grid: VolumeSpace) -> Alignment:
    """Find the affine that maximizes the correlation of a scan with the template.

    Poses on a lattice are scored, and the best few are refined by Gauss-Newton.

    Parameters
    ----------
    values : shape (grid.size,)
        Non-negative T1w intensities, best at a resolution of about 2 mm.
    """
    coarse = _build_level(values, grid, sigma=4.0, stride=5)
    fine = _build_level(values, grid, sigma=2.0, stride=3)
    center = _find_head_center(coarse.image, grid)
    best = _search_poses(coarse, fine, center, UPRIGHT_POSES)
    if best.correlation < MIN_CONFIDENT_CORRELATION:
        others = [
            _search_poses(coarse, fine, center, poses) for poses in (TILTED_POSES, TURNED_POSES)
        ]
        best = max(best, *others, key=lambda alignment: alignment.correlation)
    return best


def _search_poses(
    coarse: _Level, fine: _Level, center: Floats, rotations: Sequence[tuple[int, ...]]
) -> Alignment:
    """Return the best alignment that starts at one of `rotations`."""
    offsets = np.array(list(itertools.product((0,), (-15, 0, 15), (-15, 0, 15))))
    candidates = []
    for rotation in Rotation.from_euler("xyz", rotations, degrees=True).as_matrix():
        poses = [
            from_matvec(scale * rotation, center + offset - scale * rotation @ HEAD_CENTER)
            for scale in (0.82, 0.94)
            for offset in offsets
        ]
        scored = [Alignment(pose, _compute_correlation(coarse, pose)) for pose in poses]
        candidates.append(max(scored, key=lambda alignment: alignment.correlation))
    candidates.sort(key=lambda alignment: -alignment.correlation)
    refined = [
        _refine_affine(coarse, start.affine) for start in candidates[: 1 + len(rotations) // 4]
    ]
    best = max(refined, key=lambda alignment: alignment.correlation)
    return _refine_affine(fine, best.affine)


@cache
def _sample_template(sigma: float, stride: int) -> tuple[Floats, Floats]:
    """Return points in and around the brain, and the smoothed template's values there."""
    indices = mni.GRID.unflatten(np.arange(mni.GRID.size))[::stride, ::stride, ::stride].ravel("F")
    indices = indices[mni.compute_brain_distance()[indices] <= MARGIN_MM]
    smoothed = mni.GRID.smooth_map(mni.load_mni_template().t1w, sigma * FWHM_PER_SIGMA)
    return mni.GRID.compute_positions(indices).astype(np.float32), smoothed[indices].astype(float)


def _build_level(values: Floats, grid: VolumeSpace, sigma: float, stride: int) -> _Level:
    image = grid.smooth_map(values, sigma * FWHM_PER_SIGMA)
    gradients = [slope.ravel("F") for slope in np.gradient(grid.unflatten(image))]
    return _Level(*_sample_template(sigma, stride), image, gradients, grid)


def _find_head_center(image: Floats, grid: VolumeSpace) -> Floats:
    """Return the centroid in mm of the head's top, which excludes any neck."""
    bright = np.flatnonzero(image > image.mean())
    positions = grid.compute_positions(bright[:: len(bright) // 50_000 + 1])
    top = np.percentile(positions[:, 2], 99.8)
    return positions[positions[:, 2] > top - HEAD_HEIGHT_MM].mean(axis=0)


def _compute_correlation(level: _Level, affine: Floats) -> float:
    """Return the correlation of the template with the scan, which is 0 beyond its edges."""
    sampled = interpolate_trilinear(level.image, level.grid, apply_affine(level.points, affine))
    sampled = sampled - sampled.mean(dtype=float)
    template = level.template - level.template.mean()
    return float(sampled @ template / np.sqrt((sampled @ sampled) * (template @ template) + 1e-30))


def _refine_affine(level: _Level, affine: Floats, max_iterations: int = 30) -> Alignment:
    """Minimize |template - gain(x) image(A x) - offset|^2 over A, a linear gain and the offset.

    Regressing the image on the template instead would reward shrinking A to a uniform region.
    Points beyond the field of view are omitted, so that A does not shrink to fit a cropped scan.
    """
    to_voxels = np.linalg.inv(level.grid.affine)[:3, :3]
    correlation = 0.0
    for _ in range(max_iterations):
        points = apply_affine(level.points, affine)
        sampled = interpolate_trilinear(level.image, level.grid, points, outside=np.nan)
        is_inside = np.isfinite(sampled)
        if is_inside.mean() < MIN_INSIDE_FRACTION:
            return Alignment(affine, 0.0)
        points, template = points[is_inside], level.template[is_inside]
        basis = np.column_stack([level.points[is_inside] / 100, np.ones(len(points))])
        intensity_terms = np.column_stack([basis * sampled[is_inside, None], basis[:, 3]])
        coefficients = _solve_least_squares(intensity_terms, template)
        residuals = template - intensity_terms @ coefficients
        explained = max(1 - residuals.var() / template.var(), 0)
        correlation = float(np.copysign(np.sqrt(explained), coefficients[3]))

        slopes = [interpolate_trilinear(slope, level.grid, points) for slope in level.gradients]
        gradient = np.column_stack(slopes) @ to_voxels * (basis @ coefficients[:4])[:, None]
        affine_terms = (gradient[:, :, None] * basis[:, None]).reshape(-1, 12)
        solution = _solve_least_squares(np.column_stack([affine_terms, intensity_terms]), residuals)
        step_mm = solution[:12].reshape(3, 4)
        updated = affine + np.vstack([step_mm / [100, 100, 100, 1], np.zeros(4)])
        scales = np.linalg.svd(updated[:3, :3], compute_uv=False)
        if not SCALE_RANGE[0] < scales[2] <= scales[0] < SCALE_RANGE[1]:
            # No head has this size, so the fit only appears to be good.
            return Alignment(affine, correlation / 2)
        affine = updated
        if np.abs(step_mm).max() < 0.05:
            break
    return Alignment(affine, correlation)


def _solve_least_squares(terms: Floats, values: Floats) -> Floats:
    return np.linalg.lstsq(terms.T @ terms, terms.T @ values)[0]
