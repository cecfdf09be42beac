"""The template brain on which studies are simulated."""

from dataclasses import dataclass
from functools import cache

import nibabel as nib
import numpy as np

from bids_wrapi.array_types import Bools, Floats, Ints
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.spaces.atlas import Atlas, load_atlas
from bids_wrapi.spaces.volume import VolumeSpace

SPACE_LABEL = mni.SPACE_LABEL


@dataclass(frozen=True)
class Anatomy:
    """A gray-matter template and an atlas on one grid.

    Attributes
    ----------
    grid
        The voxel grid.
    voxels : shape (n_voxels,)
        The flat indices of the voxels with a gray-matter probability above 0.05.
    gray_matter : shape (n_voxels,)
        The probability at those voxels.
    atlas
        AAL, resampled to `grid`.
    """

    grid: VolumeSpace
    voxels: Ints
    gray_matter: Floats
    atlas: Atlas

    def get_region_mask(self, regions: tuple[str, ...]) -> Bools:
        """Return the mask, shape (n_voxels,), of the voxels in the named regions."""
        indices = {name: index for index, name in self.atlas.names.items()}
        return np.isin(self.atlas.volume[self.voxels], [indices[name] for name in regions])


@cache
def load_anatomy(voxel_mm: int) -> Anatomy:
    """Load nilearn's bundled 1 mm gray-matter template, downsampled, with the AAL atlas.

    Parameters
    ----------
    voxel_mm
        The isotropic voxel size of the result.
    """
    from nilearn.datasets import load_mni152_gm_template

    flat, grid = _resample_template(load_mni152_gm_template(resolution=1), voxel_mm)
    voxels = np.flatnonzero(flat > 0.05)
    return Anatomy(grid, voxels, flat[voxels], load_atlas("aal").resample(grid))


def load_tissues(anatomy: Anatomy) -> Floats:
    """Load the template's tissue probabilities on the anatomy's grid.

    Returns
    -------
    tissues : shape (3, grid.size)
        Gray matter, white matter, and the remainder of the brain mask as CSF.
    """
    from nilearn import datasets

    loaders = (
        datasets.load_mni152_gm_template,
        datasets.load_mni152_wm_template,
        datasets.load_mni152_brain_mask,
    )
    voxel_mm = round(anatomy.grid.voxel_sizes[0])
    gray, white, brain = (_resample_template(load(resolution=1), voxel_mm)[0] for load in loaders)
    white = np.minimum(white, 1 - gray)
    return np.array([gray, white, np.maximum(brain - gray - white, 0)], np.float32)


def _resample_template(template: nib.Nifti1Image, voxel_mm: int) -> tuple[Floats, VolumeSpace]:
    """Average a 1 mm image in cubes of `voxel_mm`; return the flat values and their grid."""
    x, y, z = (length // voxel_mm for length in template.shape)
    cropped = np.asarray(template.dataobj)[: x * voxel_mm, : y * voxel_mm, : z * voxel_mm]
    flat = cropped.reshape(x, voxel_mm, y, voxel_mm, z, voxel_mm).mean(axis=(1, 3, 5)).ravel("F")
    to_template = np.diag([voxel_mm] * 3 + [1.0])
    to_template[:3, 3] = (voxel_mm - 1) / 2
    return flat, VolumeSpace((x, y, z), template.affine @ to_template)
