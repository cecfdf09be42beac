"""Features from a registration's results, after Ashburner's lecture "Multivariate Analysis".

With phi the deformation from the template to the subject, J its Jacobian determinant, f the
subject's tissue probabilities and mu the template's::

    warped = f(phi)      modulated = J f(phi)      momentum = Q' J (f(phi) - mu)
"""

from pathlib import Path
from typing import Any

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.dataset.registrations import BUILT_IN, SHOOT, Registration
from bids_wrapi.errors import DataError
from bids_wrapi.features.mask import MIN_TISSUE_FRACTION
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.preprocessing.resolution import CROP_MARGIN, crop_to_content, limit_resolution
from bids_wrapi.spaces import deformation
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.interpolation import apply_affine, compute_grid_points, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace

# Where the deformation folds, J has no logarithm and cannot be divided by.
MIN_JACOBIAN = 0.01
# An orthonormal basis of the vectors over grey matter, white matter and the rest that sum to 0.
BASIS = np.array([[1, -1, 0], [1, 1, -2]]).T / np.sqrt([2, 6])
VOLUMES = ("gm_volume", "wm_volume", "csf_volume", "brain_volume", "tiv")


class WarpedScan:
    """One scan on the template's grid.

    Attributes
    ----------
    jacobian : shape (grid.size,)
    modulated : shape (2, grid.size)
        Gray and white matter.
    head_size
        The determinant of the deformation's affine part.
    n_folded
        The number of brain voxels whose Jacobian is not positive.
    """

    def __init__(self, registration: Registration) -> None:
        self._registration = registration
        reference = registration.reference
        grid = ImageFile.open(reference).read()[1] if reference else None
        points, self.grid = deformation.read_deformation(registration.deformation, grid)
        self.jacobian = deformation.compute_jacobian(points, self.grid)
        self.jacobian[np.isnan(points[:, 0] + points[:, 1] + points[:, 2])] = np.nan
        is_known = np.isfinite(self.jacobian)
        if {"GM", "WM"} <= set(registration.modulated):
            self.modulated = np.array([self._read_modulated(label) for label in ("GM", "WM")])
            warped = _remove_modulation(self.modulated, self.jacobian)
        else:
            warped = np.array([self._sample_native(label, points) for label in ("GM", "WM")])
            self.modulated = np.where(is_known, warped * self.jacobian, 0)
        warped[:, ~is_known] = 0
        self._warped = warped[0].copy()
        brain = np.minimum(warped.sum(axis=0), 1)
        if not np.any(brain > 0.5):
            raise DataError(
                f"{registration.deformation} leads to no brain in the subject's tissue maps.\n"
                "Check that they come from one run, and that neither was reoriented since."
            )
        affine, self._rigid = deformation.fit_linear_transforms(points, self.grid, brain)
        self.head_size = float(np.linalg.det(affine[:3, :3]))
        self.n_folded = int(np.count_nonzero((self.jacobian <= 0) & (brain > MIN_TISSUE_FRACTION)))

    def compute_checks(self, volumes: dict[str, float]) -> dict[str, Any]:
        """Return the quality measures and the grid's record, given `compute_tissue_volumes`."""
        checks = {"head_size": self.head_size, "n_folded": self.n_folded, "volume_ratio": None}
        if {"GM", "WM"} <= set(self._registration.native):
            modulated_ml = _integrate_ml(self.modulated, self.grid)
            checks["volume_ratio"] = modulated_ml / volumes["brain_volume"]
        return checks | self.grid.to_record()

    def compute_map(self, kind: str, nonlinear_only: bool) -> Floats:
        """Return a map of any kind but momentum, shape (grid.size,)."""
        head_size = np.float32(self.head_size if nonlinear_only else 1)
        match kind:
            case "rigid":
                points = apply_affine(compute_grid_points(self.grid), self._rigid)
                return self._sample_native("GM", points)
            case "warped":
                return self._warped
            case "modulated":
                return self.modulated[0] / head_size
            case "jacobian":
                return self.jacobian / head_size
            case "logjacobian":
                return np.log(np.maximum(self.jacobian / head_size, MIN_JACOBIAN))
        assert kind == "divergence"
        assert self._registration.velocity is not None
        velocity, grid = deformation.read_field(self._registration.velocity)
        if self._registration.tool == BUILT_IN:  # in mm, on a coarser grid with the same axes
            points = compute_grid_points(self.grid)
            velocity = np.array([interpolate_trilinear(axis, grid, points) for axis in velocity])
            velocity /= self.grid.voxel_sizes[:, None]
        else:
            self._require_grid(self._registration.velocity, grid)
        return deformation.compute_divergence(velocity, self.grid)

    def _sample_native(self, label: str, points: Floats) -> Floats:
        values, grid = _read_native(self._registration, label)
        if self._registration.tool == BUILT_IN:  # as the registration saw it
            cropped, grid = crop_to_content(values[None], grid, CROP_MARGIN)
            values = limit_resolution(cropped, grid)[0]
        return interpolate_trilinear(values, grid, points)

    def _read_modulated(self, label: str) -> Floats:
        path = self._registration.modulated[label]
        values, grid = _read_tissue(path)
        self._require_grid(path, grid)
        return values

    def _require_grid(self, path: Path, grid: VolumeSpace) -> None:
        if not grid.matches(self.grid):
            raise DataError(
                f"{path} is not on the grid of this subject's other files.\n"
                f"  found:    {grid}\n  expected: {self.grid}\nWrite them in one run."
            )


def compute_momentum(
    jacobian: Floats, modulated: Floats, template: Floats, basis: Floats = BASIS
) -> Floats:
    """Compute the scalar momentum. The third tissue class is the remainder of the other two.

    Parameters
    ----------
    jacobian : shape (n_voxels,)
    modulated, template : shape (2, n_voxels)
    basis : shape (3, 2)

    Returns
    -------
    momentum : shape (2, n_voxels)
    """
    residuals = modulated - jacobian * template
    return (basis[:2] - basis[2]).T.astype(np.float32) @ residuals


def compute_dice_overlap(jacobian: Floats, modulated: Floats, template: TissueTemplate) -> float:
    """Return the soft Dice coefficient of the warped tissues and the template's.

    Parameters
    ----------
    jacobian : shape (grid.size,)
    modulated : shape (2, grid.size)
        Gray and white matter on the template's grid.
    """
    return compute_soft_dice(_remove_modulation(modulated, jacobian), template.tissues)


def compute_soft_dice(first: Floats, second: Floats) -> float:
    """Return twice the sum of the minimum over the sum of both.

    Parameters
    ----------
    first, second
        Probabilities of one shape.
    """
    intersection = np.minimum(first, second).sum(dtype=float)
    return float(2 * intersection / (first.sum(dtype=float) + second.sum(dtype=float)))


def _remove_modulation(modulated: Floats, jacobian: Floats) -> Floats:
    """Return `modulated` divided by `jacobian`, clipped to [0, 1]."""
    return np.nan_to_num(modulated / np.maximum(jacobian, MIN_JACOBIAN)).clip(0, 1)


def has_background(template: Path) -> bool:
    """Return whether the classes sum to 1, as Shoot's do and Dartel's same-named files do not.

    Parameters
    ----------
    template
        A 4D image with up to 8 tissue classes.
    """
    return bool(np.median(ImageFile.open(template).read_components(8)[0].sum(axis=0)) > 0.9)


def read_template(path: Path, grid: VolumeSpace) -> Floats:
    """Read a tissue template, and interpolate it to `grid` if it is on another.

    Returns
    -------
    tissues : shape (2, grid.size)
        Gray and white matter probabilities, with 0 for NaN.
    """
    tissues, file_grid = ImageFile.open(path).read_components(8)
    if len(tissues) < 2 or not 0.5 < np.nanmax(tissues) <= 1.05:
        raise DataError(
            f"{path} is not a tissue template.\n"
            "Give a 4D image of probabilities, with grey matter first and white matter second."
        )
    tissues = np.nan_to_num(tissues[:2])
    if file_grid.matches(grid):
        return tissues
    points = compute_grid_points(grid)
    return np.array([interpolate_trilinear(values, file_grid, points) for values in tissues])


def compute_tissue_volumes(registration: Registration) -> dict[str, float]:
    """Integrate the tissue maps, in native space where those exist.

    Returns
    -------
    volumes
        In ml, by the names in VOLUMES. Without a CSF map, `csf_volume` and `tiv` are absent.
    """
    by_label = {key: _integrate_ml(*_read_native(registration, key)) for key in registration.native}
    for label in registration.modulated.keys() - by_label.keys():
        by_label[label] = _integrate_ml(*_read_tissue(registration.modulated[label]))
    if "CSF" not in by_label and registration.labels:
        values, grid = ImageFile.open(registration.labels).read()
        cavity = _integrate_ml(np.nan_to_num(values).clip(0, 1), grid)
        by_label["CSF"] = cavity - (by_label["GM"] + by_label["WM"])
    return summarize_volumes(by_label)


def summarize_volumes(by_label: dict[str, float]) -> dict[str, float]:
    """Return the volumes and their sums, by the names in VOLUMES.

    Parameters
    ----------
    by_label
        The volumes of GM, WM and optionally CSF.
    """
    brain = by_label["GM"] + by_label["WM"]
    volumes = {f"{label.lower()}_volume": value for label, value in by_label.items()}
    volumes["brain_volume"] = brain
    if "CSF" in by_label:
        volumes["tiv"] = brain + by_label["CSF"]
    return volumes


def _integrate_ml(values: Floats, grid: VolumeSpace) -> float:
    """Return the sum of `values` times the voxel volume, in ml."""
    return float(values.sum(dtype=float) * abs(np.linalg.det(grid.affine[:3, :3])) / 1000)


def _read_native(registration: Registration, label: str) -> tuple[Floats, VolumeSpace]:
    """Return the native-space probabilities of tissue `label`, and their grid.

    Shoot's rc files have the template's space in their sform, and the subject's in their qform.
    """
    path = registration.native[label]
    values, grid = _read_tissue(path)
    if registration.tool == SHOOT and path.name.startswith("r"):
        grid = ImageFile.open(path).get_qform_grid() or grid
    if values.max() > 1.5:
        raise DataError(
            f"{path} reaches {values.max():g}, and is no map of probabilities.\n"
            "Scale it to lie between 0 and 1."
        )
    return values, grid


def _read_tissue(path: Path) -> tuple[Floats, VolumeSpace]:
    """Return a tissue map with 0 for non-finite values, and its grid."""
    values, grid = ImageFile.open(path).read()
    return np.nan_to_num(values, copy=False, posinf=0, neginf=0), grid
