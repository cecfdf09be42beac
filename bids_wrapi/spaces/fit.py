"""Validation that an atlas and a set of volumes are in the same template space."""

from __future__ import annotations

import itertools
import re
from typing import TYPE_CHECKING, cast

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.errors import DataError
from bids_wrapi.spaces.templates import TemplateSpace

if TYPE_CHECKING:
    from bids_wrapi.spaces.atlas import Atlas
    from bids_wrapi.spaces.volume import VolumeSpace

# Spaces whose coordinates are not those of the adult MNI brain.
_NOT_MNI = re.compile(
    r"infant|pediatric|dhcp|fischer|^whs|oasis30|^nki|talairach|native|^t[12]w$|^anat$|^orig$",
    re.IGNORECASE,
)
_MNI = re.compile(r"^(mni|icbm|ixi549)", re.IGNORECASE)
# The atlas or the mask must have this fraction within MARGIN_MM of the other's outline.
MIN_INSIDE_FRACTION = 0.8
MARGIN_MM = 8.0
MAX_BRAIN_LITERS = 4.0
# The atlas's extent over the field of view of the maps.
MAX_LENGTH_RATIO = 2.5
_MAX_POINT_COUNT = 20_000
_DIRECTIONS = np.array([d for d in itertools.product((-1, 0, 1), repeat=3) if any(d)])


def resample_atlas(
    atlas: Atlas, grid: VolumeSpace, voxels: Ints, space_label: str, description: str
) -> Atlas:
    """Resample `atlas` to `grid`, or raise DataError if they are in different spaces.

    Either may cover a part of the brain, so a small overlap alone is no error.

    Parameters
    ----------
    voxels : shape (n_voxels,)
        The maps' mask.
    space_label
        The maps' space, as `name` or `name+cohort`.
    description
        The maps' description in the error message.
    """
    atlas_grid = cast("VolumeSpace", atlas.space)
    resampled = atlas.resample(grid)
    labeled = np.flatnonzero(atlas.volume)
    atlas_points = _sample_points(atlas_grid, labeled)
    mask_points = _sample_points(grid, voxels)
    inside_fraction = max(
        _compute_inside_fraction(atlas_points, mask_points),
        _compute_inside_fraction(mask_points, atlas_points),
    )
    liters = len(labeled) * np.prod(atlas_grid.voxel_sizes) / 1e6
    # Labels that fill the image do not outline a brain.
    is_too_large = liters > MAX_BRAIN_LITERS and len(labeled) < atlas_grid.size / 2
    length_ratio = np.ptp(atlas_points, axis=0).max() / (grid.voxel_sizes * grid.shape).max()
    is_native = TemplateSpace.from_label(space_label).is_native
    if is_different_space(atlas.space_label, space_label) or (
        is_native and is_mni_space(atlas.space_label)
    ):
        reason = f"it is in the space {atlas.space_label}, and they are in {space_label}"
    elif is_too_large or length_ratio > MAX_LENGTH_RATIO:
        reason = "their sizes in mm are not those of one brain"
    elif inside_fraction < MIN_INSIDE_FRACTION or not resampled.volume[voxels].any():
        distance = np.linalg.norm(atlas_points.mean(axis=0) - mask_points.mean(axis=0))
        reason = (
            f"it labels {resampled.compute_coverage(voxels):.0%} of their mask, and the two "
            f"centres are {distance:.0f} mm apart"
        )
    else:
        return resampled
    raise DataError(
        f"The atlas {atlas.label} does not fit {description}: {reason}.\n"
        f"  atlas: {atlas.space}\n  maps:  {grid}\n"
        "Give an --atlas in the maps' space, and check the affine of both."
    )


def is_different_space(label_a: str, label_b: str) -> bool:
    """Return whether two space labels name different template families or template cohorts.

    Parameters
    ----------
    label_a, label_b
        `name` or `name+cohort`. An empty or unrecognized part differs from nothing.
    """
    a = TemplateSpace.from_label(label_a)
    b = TemplateSpace.from_label(label_b)
    pairs = (_get_family(a.name), _get_family(b.name)), (a.cohort, b.cohort)
    return any(first and second and first != second for first, second in pairs)


def is_mni_space(space_label: str) -> bool:
    """Return whether a space has the coordinates of the adult MNI brain, as bundled atlases do.

    Parameters
    ----------
    space_label
        `name` or `name+cohort`. An empty or unrecognized label gives False.
    """
    return _get_family(TemplateSpace.from_label(space_label).name) == "mni"


def _get_family(space_label: str) -> str:
    """Return the template family, or "" if the label does not identify one."""
    match = _NOT_MNI.search(space_label)
    if match:
        return match[0].casefold()
    return "mni" if _MNI.search(space_label) else ""


def _sample_points(grid: VolumeSpace, voxels: Ints) -> Floats:
    """Return the positions in mm of up to _MAX_POINT_COUNT evenly strided `voxels`."""
    return grid.compute_positions(voxels[:: len(voxels) // _MAX_POINT_COUNT + 1])


def _compute_inside_fraction(points: Floats, outline_points: Floats) -> float:
    """Return the fraction of `points` in the hull of `outline_points` along 26 directions."""
    directions = (_DIRECTIONS / np.linalg.norm(_DIRECTIONS, axis=1, keepdims=True)).T
    extents = (outline_points @ directions).max(axis=0) + MARGIN_MM
    return float((points @ directions <= extents).all(axis=1).mean())
