"""Simulated scans that are deformed copies of the template, with their true transforms."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter
from scipy.spatial.transform import Rotation

from bids_wrapi.array_types import Floats
from bids_wrapi.simulation.anatomy import Anatomy, load_tissues
from bids_wrapi.simulation.study import AGING_REGIONS
from bids_wrapi.spaces.interpolation import apply_affine, compute_grid_points, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace

SEX_REGIONS = ("Amygdala_L", "Amygdala_R", "Precuneus_L", "Precuneus_R", "Putamen_L", "Putamen_R")
# Relative effects: on the regions' volume and gray-matter probability, and on the head's length.
VOLUME_LOSS_PER_DECADE = 0.035
TISSUE_LOSS_PER_DECADE = 0.02
SEX_VOLUME_DIFFERENCE = 0.1
SEX_LENGTH_DIFFERENCE = 0.04
# Standard deviations between subjects; the last two are relative.
DISPLACEMENT_STD_MM = 1.5
TISSUE_STD = 0.08
LENGTH_STD = 0.025


@dataclass(frozen=True)
class Scan:
    """One subject's tissue maps and their transform from the template.

    A template point x lies at affine(x + displacement(x)) in the subject.

    Attributes
    ----------
    affine, rigid : shape (4, 4)
        `rigid` is `affine` without its scaling.
    displacement : shape (n_template_voxels, 3)
        In mm.
    tissues : shape (3, grid.size)
        Gray matter, white matter and CSF.
    grid
        The subject's native grid.
    """

    participant_id: str
    affine: Floats
    rigid: Floats
    displacement: Floats
    tissues: Floats
    grid: VolumeSpace


def draw_cohort(n_subjects: int, seed: int) -> pd.DataFrame:
    """Draw a table of subjects with uniform ages from 20 to 80 and balanced sexes.

    Returns
    -------
    DataFrame
        With the columns `participant_id`, `age` and `sex`.
    """
    rng = np.random.default_rng(seed)
    participant_ids = [f"sub-{index + 1:03d}" for index in range(n_subjects)]
    ages = rng.uniform(20, 80, n_subjects).round(1)
    sexes = np.where(rng.permutation(n_subjects) % 2, "M", "F")
    return pd.DataFrame({"participant_id": participant_ids, "age": ages, "sex": sexes})


def simulate_scans(table: pd.DataFrame, anatomy: Anatomy, seed: int) -> Iterator[Scan]:
    """Simulate one scan per subject.

    Age shrinks some regions, which the deformation captures, and lowers their gray-matter
    probability, which it does not. Sex changes the volume of other regions and of the head.

    Parameters
    ----------
    table
        As `draw_cohort` returns it.

    Yields
    ------
    Scan
        In the order of `table`.
    """
    rng = np.random.default_rng([seed, 1])
    grid = anatomy.grid
    voxel_mm = grid.voxel_sizes[0]
    template_gray, template_white, template_csf = load_tissues(anatomy)
    age_mask, sex_mask = np.zeros((2, grid.size))
    age_mask[anatomy.voxels] = anatomy.get_region_mask(AGING_REGIONS)
    sex_mask[anatomy.voxels] = anatomy.get_region_mask(SEX_REGIONS)
    age_field = _compute_expansion_field(age_mask, grid)
    sex_field = _compute_expansion_field(sex_mask, grid)
    margin = int(np.ceil(15 / voxel_mm))
    padded = VolumeSpace(tuple(length + 2 * margin for length in grid.shape), grid.affine.copy())
    padded.affine[:3, 3] -= margin * voxel_mm

    def draw_noise(count: int, sigma_mm: float) -> Floats:
        """Draw smooth Gaussian fields of unit variance, shape (count, grid.size)."""
        white = rng.standard_normal((count, *grid.shape[::-1]), np.float32)
        fields = gaussian_filter(white, sigma_mm / voxel_mm, axes=(1, 2, 3), mode="wrap")
        return fields.reshape(count, -1) / fields.std()

    for participant_id, age, sex in table.itertuples(index=False):
        decades = (age - 50) / 10
        sex_code = 0.5 if sex == "M" else -0.5
        shrinkage = VOLUME_LOSS_PER_DECADE * decades * age_field
        displacement = DISPLACEMENT_STD_MM * draw_noise(3, 14).T
        displacement += SEX_VOLUME_DIFFERENCE * sex_code * sex_field - shrinkage
        gain = 1 + TISSUE_STD * draw_noise(1, 4)[0] - TISSUE_LOSS_PER_DECADE * decades * age_mask
        gray = np.clip(template_gray * gain, 0, template_gray + template_csf)
        tissues = [gray, template_white, template_gray + template_csf - gray]

        rigid = np.eye(4)
        rigid[:3, :3] = Rotation.from_rotvec(rng.normal(0, 0.05, 3)).as_matrix()
        rigid[:3, 3] = rng.normal(0, 8, 3)
        length = 1 + SEX_LENGTH_DIFFERENCE * sex_code + LENGTH_STD * rng.normal()
        affine = rigid @ np.diag([length] * 3 + [1])
        native = VolumeSpace(padded.shape, rigid @ padded.affine)
        # Invert the deformation by the fixed-point iteration x = y - displacement(x).
        points = target = apply_affine(compute_grid_points(native), np.linalg.inv(affine))
        for _ in range(6):
            offsets = [interpolate_trilinear(values, grid, points) for values in displacement.T]
            points = target - np.column_stack(offsets)
        in_native = np.array([interpolate_trilinear(values, grid, points) for values in tissues])
        yield Scan(participant_id, affine, rigid, displacement, in_native, native)


def _compute_expansion_field(mask: Floats, grid: VolumeSpace) -> Floats:
    """Compute the displacement in mm, shape (grid.size, 3), whose divergence is `mask` smoothed."""
    # Solve Poisson's equation in the Fourier domain, and take the gradient of the solution.
    spectrum = np.fft.fftn(gaussian_filter(grid.unflatten(mask), 3 / grid.voxel_sizes))
    frequencies = np.meshgrid(*map(np.fft.fftfreq, grid.shape, grid.voxel_sizes), indexing="ij")
    squares = np.maximum(np.sum(np.square(frequencies), axis=0), 1e-12)
    components = [np.fft.ifftn(spectrum * f / squares / (2j * np.pi)).real for f in frequencies]
    return np.column_stack([component.ravel("F") for component in components])
