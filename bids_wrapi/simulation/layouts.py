"""Writing simulated scans in the file layouts of fMRIPrep and of SPM's Shoot."""

from pathlib import Path

import nibabel as nib
import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.dataset.registrations import TISSUES
from bids_wrapi.derivatives.files import write_image
from bids_wrapi.derivatives.transforms import write_composite
from bids_wrapi.io.atomic import write_atomically
from bids_wrapi.simulation.anatomy import SPACE_LABEL, Anatomy, load_tissues
from bids_wrapi.simulation.bids import initialize_dataset
from bids_wrapi.simulation.deformations import Scan, draw_cohort, simulate_scans
from bids_wrapi.spaces.deformation import compute_jacobian
from bids_wrapi.spaces.interpolation import apply_affine, compute_grid_points, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace


def write_cohort(root: Path, pipeline: str, anatomy: Anatomy, n_subjects: int, seed: int) -> None:
    """Simulate a cohort, and write it as a dataset with one pipeline's derivatives.

    Parameters
    ----------
    root
        The dataset's directory. The scans go into `derivatives/<pipeline>`.
    pipeline
        `fmriprep` or `shoot`.
    anatomy
        The template that the scans are deformed from.
    n_subjects, seed
        As for `draw_cohort`. The same values give the same images.
    """
    table = draw_cohort(n_subjects, seed)
    directory = root / "derivatives" / pipeline
    initialize_dataset(root, table)
    for scan in simulate_scans(table, anatomy, seed):
        write = write_fmriprep if pipeline == "fmriprep" else write_shoot
        write(scan, anatomy.grid, directory / scan.participant_id / "anat")
    if pipeline == "shoot":
        tissues = load_tissues(anatomy)[:2]
        with_background = np.vstack([tissues, 1 - tissues.sum(axis=0)])
        _save_nifti(directory / "Template_4.nii", anatomy.grid.to_image(with_background))


def write_fmriprep(scan: Scan, grid: VolumeSpace, directory: Path) -> None:
    """Write a scan's native tissue maps, its warped gray matter and its transform.

    Parameters
    ----------
    grid
        The template's grid.
    directory
        The subject's `anat` directory.
    """
    prefix = directory / scan.participant_id
    for label, values in zip(TISSUES, scan.tissues, strict=True):
        write_image(Path(f"{prefix}_label-{label}_probseg.nii.gz"), scan.grid.to_image(values))
    warped = interpolate_trilinear(scan.tissues[0], scan.grid, _compute_deformation(scan, grid))
    warped_path = Path(f"{prefix}_space-{SPACE_LABEL}_label-GM_probseg.nii.gz")
    write_image(warped_path, grid.to_image(warped))
    path = Path(f"{prefix}_from-T1w_to-{SPACE_LABEL}_mode-image_xfm.h5")
    write_composite(path, [scan.affine, (scan.displacement, grid)])


def write_shoot(scan: Scan, grid: VolumeSpace, directory: Path) -> None:
    """Write a scan's rc1, rc2, c3, Jacobian, deformation and velocity images.

    The velocity is approximated by the displacement, which holds for small deformations.

    Parameters
    ----------
    grid
        The template's grid.
    directory
        The subject's `anat` directory.
    """
    name = f"{scan.participant_id}_T1w"
    aligned = apply_affine(compute_grid_points(grid), scan.rigid)
    for number, values in enumerate(scan.tissues[:2], start=1):
        image = grid.to_image(interpolate_trilinear(values, scan.grid, aligned))
        image.set_qform(scan.rigid @ grid.affine, code="aligned", update_affine=False)
        _save_nifti(directory / f"rc{number}{name}.nii", image)
    _save_nifti(directory / f"c3{name}.nii", scan.grid.to_image(scan.tissues[2]))
    points = _compute_deformation(scan, grid)
    displacement = apply_affine(points, np.linalg.inv(scan.rigid)) - compute_grid_points(grid)
    velocity = displacement @ np.linalg.inv(grid.affine[:3, :3]).T  # in voxels
    jacobian = compute_jacobian(points, grid)
    _save_nifti(directory / f"j_rc1{name}_Template.nii", grid.to_image(jacobian))
    write_field(directory / f"y_rc1{name}_Template.nii", points, grid)
    write_field(directory / f"v_rc1{name}_Template.nii", velocity, grid)


def write_field(path: Path, vectors: Floats, grid: VolumeSpace) -> None:
    """Write a vector field as a NIfTI image in SPM's shape (X, Y, Z, 1, 3).

    Parameters
    ----------
    vectors : shape (grid.size, 3)
    """
    values = vectors.astype(np.float32).reshape(*grid.shape, 1, 3, order="F")
    _save_nifti(path, nib.Nifti1Image(values, grid.affine))


def _compute_deformation(scan: Scan, grid: VolumeSpace) -> Floats:
    """Map the template's voxels to the subject's coordinates in mm, shape (grid.size, 3)."""
    displaced = compute_grid_points(grid) + scan.displacement.astype(np.float32)
    return apply_affine(displaced, scan.affine)


def _save_nifti(path: Path, image: nib.Nifti1Image) -> None:
    """Write `image` to `path` atomically."""
    with write_atomically(path) as temporary:
        nib.save(image, temporary)
