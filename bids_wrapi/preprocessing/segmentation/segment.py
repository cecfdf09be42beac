"""Segmentation of a T1w scan, with or without a skull, under priors from the MNI template."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.preprocessing.registration.geodesic import ShootingTemplate
from bids_wrapi.preprocessing.registration.metric import Regularization
from bids_wrapi.preprocessing.registration.shooting import (
    APPROXIMATE_STAGES,
    ShootingSolver,
    SubjectTissues,
)
from bids_wrapi.preprocessing.resolution import CROP_MARGIN, crop_to_content, limit_resolution
from bids_wrapi.preprocessing.segmentation.bias import BiasBasis
from bids_wrapi.preprocessing.segmentation.mixture import (
    Mixture,
    Voxels,
    fit_mixture,
    initialize_mixture,
)
from bids_wrapi.spaces.deformation import fit_linear_transforms
from bids_wrapi.spaces.interpolation import compute_grid_points, interpolate_trilinear
from bids_wrapi.spaces.volume import FWHM_PER_SIGMA, VolumeSpace

# Voxels farther than this from the template's brain are not classified.
MAX_DISTANCE_MM = 10.0
# The template's mask is tight. The cranial cavity extends this far beyond it.
CAVITY_MARGIN_MM = 2.2
# The priors' smoothing in mm and their floor in the cavity, before and after they are warped.
# The first floor is high because ventricles can be several times the template's.
AFFINE_PRIORS = (2.0, 0.04)
WARPED_PRIORS = (1.0, 0.012)
FIT_VOXEL_COUNT = 60_000
EM_ITERATION_COUNT = 8
BLOCK_VOXEL_COUNT = 2**16


class Segmentation(NamedTuple):
    """A scan's tissues.

    Attributes
    ----------
    tissues : shape (3, grid.size)
        GM, WM and CSF probabilities, as uint8 in units of 1/255.
    corrected : shape (grid.size,)
        The intensities over the bias field, with white matter near 1.
    affine : shape (4, 4)
        From MNI mm to scan mm.
    mixture
    """

    tissues: Ints
    corrected: Floats
    affine: Floats
    mixture: Mixture


def segment_scan(values: Floats, grid: VolumeSpace, affine: Floats) -> Segmentation:
    """Classify a scan under affinely aligned priors, warp the priors to it, and classify it again.

    Parameters
    ----------
    values : shape (grid.size,)
        Non-negative T1w intensities.
    affine : shape (4, 4)
        From MNI mm to scan mm.
    """
    scan = _AlignedScan(values, grid, affine)
    priors = _build_priors(*AFFINE_PRIORS)
    samples = scan.sample_voxels(priors)
    mixture = fit_mixture(initialize_mixture(samples), samples, EM_ITERATION_COUNT)
    # The posteriors count less dura as gray matter, which would pull the priors outwards.
    tissues = scan.classify(mixture.compute_posteriors, scan.correct_bias(mixture), priors)

    solver = _build_solver()
    template = solver.template
    subject = prepare_tissues(tissues[:2], grid, affine)
    displacement = solver.register(subject, APPROXIMATE_STAGES).deformation.displacement
    inverse = template.compute_inverse_points(displacement, is_approximate=True)
    priors = _build_priors(*WARPED_PRIORS)
    priors = np.array([interpolate_trilinear(prior, mni.GRID, inverse) for prior in priors])
    mixture = fit_mixture(mixture, scan.sample_voxels(priors), EM_ITERATION_COUNT)
    corrected = scan.correct_bias(mixture)
    tissues = scan.classify(mixture.compute_tissues, corrected, priors)

    points = template.compute_points(displacement)
    linear_part = fit_linear_transforms(points, mni.GRID, template.tissues.sum(axis=0))[0]
    return Segmentation(tissues, corrected, affine @ linear_part, mixture)


def prepare_tissues(tissues: Floats | Ints, grid: VolumeSpace, affine: Floats) -> SubjectTissues:
    """Crop and blur native gray and white matter for a registration.

    Parameters
    ----------
    tissues : shape (2, grid.size)
        Probabilities, or uint8 in units of 1/255.
    affine : shape (4, 4)
        From template mm to scan mm.
    """
    cropped, grid = crop_to_content(tissues, grid, CROP_MARGIN)
    if cropped.dtype == np.uint8:
        cropped = cropped * np.float32(1 / 255)
    blurred = limit_resolution(cropped, grid)
    return SubjectTissues(blurred, VolumeSpace(grid.shape, np.linalg.inv(affine) @ grid.affine))


@cache
def _build_solver() -> ShootingSolver:
    """Return the solver that warps the priors, which threads share."""
    tissues = mni.load_mni_template().tissues
    return ShootingSolver(ShootingTemplate(tissues, mni.GRID, Regularization()))


@cache
def _build_priors(sigma: float, floor: float) -> Floats:
    """Return the priors of GM, WM and CSF, smoothed by `sigma` mm, shape (3, mni.GRID.size)."""
    tissues = mni.load_mni_template().tissues
    cavity = np.clip((CAVITY_MARGIN_MM + 1 - mni.compute_brain_distance()) / 2, 0, 1)
    csf = np.maximum(cavity - tissues.sum(axis=0), 0)
    priors = mni.GRID.smooth_map(np.vstack([tissues, csf]), sigma * FWHM_PER_SIGMA)
    return (priors + floor * priors.sum(axis=0)) / (1 + 3 * floor)


class _AlignedScan:
    """The voxels of a scan that are near the template's brain, unless they are masked to 0."""

    def __init__(self, values: Floats, grid: VolumeSpace, affine: Floats) -> None:
        self._values = values
        self._grid = VolumeSpace(grid.shape, np.linalg.inv(affine) @ grid.affine)
        distance = mni.compute_brain_distance()
        plane_size = grid.shape[0] * grid.shape[1]
        plane = compute_grid_points(VolumeSpace((*grid.shape[:2], 1), self._grid.affine))
        voxels = []
        points = []
        for index in range(grid.shape[2]):
            shifted = plane + (index * self._grid.affine[:3, 2]).astype(np.float32)
            distances = interpolate_trilinear(distance, mni.GRID, shifted, outside=np.inf)
            has_data = values[index * plane_size : (index + 1) * plane_size] > 0
            near = np.flatnonzero(has_data & (distances < MAX_DISTANCE_MM))
            voxels.append(near + index * plane_size)
            points.append(shifted[near])
        self._voxels = np.concatenate(voxels)
        self._points = np.concatenate(points)
        n_samples = min(FIT_VOXEL_COUNT, len(self._voxels))
        self._samples = np.linspace(0, len(self._voxels) - 1, n_samples).astype(int)
        self._basis = BiasBasis(grid.shape, self._voxels[self._samples])

    def sample_voxels(self, priors: Floats) -> Voxels:
        """Return evenly spread voxels, with (3, mni.GRID.size) `priors` interpolated at them."""
        voxels = self._voxels[self._samples]
        sampled_priors = _sample_priors(priors, self._points[self._samples])
        return Voxels(self._values[voxels], sampled_priors, self._basis.evaluate(voxels))

    def correct_bias(self, mixture: Mixture) -> Floats:
        """Return the whole scan divided by the mixture's bias field."""
        corrected = self._basis.compute_field(-mixture.bias)
        corrected *= self._values
        return corrected

    def classify(
        self, classifier: Callable[[Floats, Floats], Floats], corrected: Floats, priors: Floats
    ) -> Ints:
        """Return the first three rows of `classifier(intensities, priors)`, in units of 1/255."""
        tissues = np.zeros((3, self._grid.size), np.uint8)
        for start in range(0, len(self._voxels), BLOCK_VOXEL_COUNT):
            block = slice(start, start + BLOCK_VOXEL_COUNT)
            voxels = self._voxels[block]
            block_priors = _sample_priors(priors, self._points[block])
            tissues[:, voxels] = np.rint(255 * classifier(corrected[voxels], block_priors)[:3])
        return tissues


def _sample_priors(priors: Floats, points: Floats) -> Floats:
    """Return the priors of all four classes at MNI `points`, shape (4, n_points)."""
    tissues = np.array([interpolate_trilinear(prior, mni.GRID, points) for prior in priors])
    nonbrain = np.maximum(1 - tissues.sum(axis=0), 0)
    return np.vstack([tissues, nonbrain])
