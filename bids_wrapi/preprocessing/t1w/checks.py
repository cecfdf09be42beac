"""The checks that reject a scan. Each depends on that scan alone, never on the cohort."""

import numpy as np
from scipy.spatial.transform import Rotation

from bids_wrapi.array_types import Floats
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.preprocessing.registration.affine import Alignment
from bids_wrapi.preprocessing.segmentation.mixture import CSF, GM, WM
from bids_wrapi.preprocessing.segmentation.segment import Segmentation
from bids_wrapi.spaces.interpolation import apply_affine, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace

MIN_FOREGROUND_ML = 300
MAX_VOXEL_MM = 5.5
MAX_EXTENT_MM = 700
MIN_CORRELATION = 0.45
MAX_ROTATION_DEGREES = 70
# Of white matter's median intensity over gray matter's, where the template has each.
MIN_CONTRAST_RATIO = 1.03
NEIGHBORHOOD_FWHM = 20.0
# The fraction of the template's tissue, 3 mm or more inside its brain, that has no data.
MAX_MISSING_FRACTION = 0.02
# The area of tissue on one face of the image's content. A tangent face has a few cm^2.
MAX_FACE_AREA_CM2 = 22
MAX_FACE_WM_AREA_CM2 = 4
# Priors give even a misaligned scan tissues that overlap the template's, but little contrast.
MIN_CONTRAST_TO_NOISE = 1.4


class UnusableScanError(Exception):
    """Raised with the reason, a clause that follows the scan's file name."""


def validate_content(values: Floats, grid: VolumeSpace) -> None:
    """Reject a blank image, and one whose geometry is not that of a head.

    Parameters
    ----------
    values : shape (grid.size,)
        Non-negative intensities, with 0 for the lowest.
    """
    if not values.any():
        raise UnusableScanError("is blank: all its voxels have one value")
    if grid.voxel_sizes.max() > MAX_VOXEL_MM or min(grid.shape) < 16:
        raise UnusableScanError(f"has too few slices or too thick ones to segment ({grid})")
    if (grid.voxel_sizes * grid.shape).max() > MAX_EXTENT_MM:
        raise UnusableScanError(f"is larger than a head; check its voxel size ({grid})")
    foreground_ml = np.count_nonzero(values) * np.prod(grid.voxel_sizes) / 1000
    if foreground_ml < MIN_FOREGROUND_ML:
        raise UnusableScanError(
            f"is nearly blank, or has a wrong voxel size: its signal fills {foreground_ml:.0f} ml"
        )


def validate_alignment(values: Floats, grid: VolumeSpace, alignment: Alignment) -> None:
    """Reject a scan that has another contrast, lacks part of the brain, or did not align.

    Parameters
    ----------
    values : shape (grid.size,)
        As in `validate_content`.
    """
    affine = alignment.affine
    is_deep = mni.compute_brain_distance() < -3
    points = mni.GRID.compute_positions(np.flatnonzero(is_deep)).astype(np.float32)
    aligned = np.zeros(mni.GRID.size, np.float32)
    aligned[is_deep] = interpolate_trilinear(values, grid, apply_affine(points, affine))
    is_gray, is_white = (mni.load_mni_template().tissues > 0.85) & is_deep
    missing_fraction = np.mean(aligned[is_gray | is_white] == 0)
    if missing_fraction > MAX_MISSING_FRACTION:
        raise UnusableScanError(
            f"has a cropped field of view, or a wrong voxel size: about {missing_fraction:.0%} of "
            "the brain has no data"
        )
    # Intensities relative to their neighborhood's mean are free of the bias field.
    sums, weights = mni.GRID.smooth_map(np.array([aligned, is_deep], np.float32), NEIGHBORHOOD_FWHM)
    relative = aligned * weights / (sums + 1e-9)
    if np.median(relative[is_white]) < MIN_CONTRAST_RATIO * np.median(relative[is_gray]):
        raise UnusableScanError(
            "is not T1-weighted, or is not oriented as its header says: white matter is not "
            "brighter than grey matter, as in a T2w, FLAIR or PD image"
        )
    if alignment.correlation < MIN_CORRELATION:
        raise UnusableScanError(
            f"failed to align with the template (correlation {alignment.correlation:.2f}); check "
            "that it is a T1w image of a whole brain, with the right orientation and voxel size"
        )
    degrees = np.degrees(Rotation.from_matrix(affine[:3, :3]).magnitude())
    if degrees > MAX_ROTATION_DEGREES:
        raise UnusableScanError(
            f"is {degrees:.0f} degrees from the orientation in its header, which may therefore "
            "also swap left and right"
        )


def validate_segmentation(values: Floats, grid: VolumeSpace, segmentation: Segmentation) -> None:
    """Reject a scan whose brain is cut by the edge of its data, or does not fit the template.

    Parameters
    ----------
    values : shape (grid.size,)
        As in `validate_content`.
    grid
        In RAS order.
    """
    has_data = grid.unflatten(values) > 0
    tissues = grid.unflatten(segmentation.tissues[:CSF])
    for axis, sides in enumerate((("left", "right"), ("back", "front"), ("bottom", "top"))):
        other_axes = tuple(other for other in range(3) if other != axis)
        voxel_cm2 = np.prod(grid.voxel_sizes[list(other_axes)]) / 100
        first_and_last = np.flatnonzero(has_data.any(axis=other_axes))[[0, -1]]
        for side, index in zip(sides, first_and_last, strict=True):
            face = np.moveaxis(tissues, axis, 0)[index]
            areas = face.sum(axis=(0, 1)) / 255 * voxel_cm2
            if areas.sum() > MAX_FACE_AREA_CM2 or areas[WM] > MAX_FACE_WM_AREA_CM2:
                raise UnusableScanError(
                    f"has a cropped field of view: it cuts through {areas.sum():.0f} cm2 of brain "
                    f"at the {side}"
                )
    mixture = segmentation.mixture
    is_ordered = mixture.means[CSF] < mixture.means[GM]
    if not (is_ordered and mixture.contrast_to_noise >= MIN_CONTRAST_TO_NOISE):
        raise UnusableScanError(
            "failed to register: where the template has grey and white matter, its intensities "
            f"differ by {mixture.contrast_to_noise:.1f} standard deviations, and "
            f"{MIN_CONTRAST_TO_NOISE} is required; check its contrast, noise and orientation"
        )


def is_skull_stripped(values: Floats, grid: VolumeSpace, affine: Floats) -> bool:
    """Return whether most of the scalp has no signal.

    Parameters
    ----------
    values : shape (grid.size,)
        As in `validate_content`.
    affine : shape (4, 4)
        From MNI mm to scan mm.
    """
    distance = mni.compute_brain_distance()
    scalp = mni.GRID.compute_positions(np.flatnonzero((distance > 8) & (distance < 12))[::7])
    points = apply_affine(scalp.astype(np.float32), affine)
    return bool(np.mean(interpolate_trilinear(values, grid, points) == 0) > 0.7)
