"""The template that raw scans are registered to."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.errors import DataError
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.morphometry import compute_soft_dice, read_template
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.preprocessing.registration.affine import align_with_mni
from bids_wrapi.preprocessing.registration.geodesic import ShootingTemplate
from bids_wrapi.preprocessing.registration.metric import Regularization
from bids_wrapi.preprocessing.registration.shooting import ShootingSolver
from bids_wrapi.preprocessing.t1w.figures import TISSUE_BRIGHTNESS
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.volume import VolumeSpace

# With this soft Dice coefficient, a template counts as being in MNI coordinates.
MIN_MNI_OVERLAP = 0.75
MIN_TEMPLATE_CORRELATION = 0.6
# A template whose center is farther than this from MNI's gets a translated grid.
MAX_OFFSET_MM = 8


@dataclass(frozen=True)
class Target:
    """A registration target.

    Attributes
    ----------
    space_label
        The BIDS space entity. Unless it is MNI's, it ends in a fingerprint of the template.
    solver
    to_mni : shape (4, 4)
        From the template's mm to MNI mm.
    description
        The template's origin, for the report.
    """

    space_label: str
    solver: ShootingSolver
    to_mni: Floats
    description: str

    @property
    def is_in_mni(self) -> bool:
        """Whether the bundled atlases apply."""
        return bool(np.array_equal(self.to_mni, np.eye(4)))

    @property
    def tissue_template(self) -> TissueTemplate:
        """The template as a model saves it."""
        template = self.solver.template
        return TissueTemplate(template.tissues, template.grid, True, tuple(template.regularization))


@cache
def create_mni_target() -> Target:
    """Return the target of `--template mni`.

    Returns
    -------
    target
        ICBM152 with its odds of white against gray matter squared. That boundary is then about as
        sharp as in one scan, and attracts the scan's more precisely.
    """
    tissues = mni.load_mni_template().tissues
    squares = np.square(tissues)
    sharpened = tissues.sum(axis=0).clip(0, 1) * squares / (squares.sum(axis=0) + 1e-12)
    solver = ShootingSolver(ShootingTemplate(sharpened, mni.GRID, Regularization()))
    return Target(mni.SPACE_LABEL, solver, np.eye(4), "ICBM152 2009a")


def create_target(template: TissueTemplate, description: str) -> Target:
    """Return the target of any template, or raise DataError if it is not a brain.

    Parameters
    ----------
    template
        On the MNI grid or a translation of it. Without a regularization, it gets the default.
    description
        The template's origin, for messages and the report.
    """
    tissues, grid = template.tissues.astype(np.float32), template.grid
    regularization = Regularization(*template.regularization)
    mni_tissues = create_mni_target().solver.template.tissues
    is_on_mni_grid = grid.matches(mni.GRID)
    if (
        is_on_mni_grid
        and np.array_equal(tissues, mni_tissues)
        and regularization == Regularization()
    ):
        return create_mni_target()
    to_mni: Floats = np.eye(4)
    if not is_on_mni_grid or compute_soft_dice(tissues, mni_tissues) < MIN_MNI_OVERLAP:
        alignment = align_with_mni(TISSUE_BRIGHTNESS @ tissues, grid)
        if not alignment.correlation > MIN_TEMPLATE_CORRELATION:
            raise DataError(
                f"The template {description} does not look like a human brain: its correlation "
                f"with MNI's is {alignment.correlation:.2f}.\nCheck its orientation, and that grey "
                "matter is its first volume and white matter its second."
            )
        to_mni = np.linalg.inv(alignment.affine)
    label = "study" + compute_fingerprint(tissues, grid.affine, tuple(regularization), length=8)
    solver = ShootingSolver(ShootingTemplate(tissues, grid, regularization))
    return Target(label, solver, to_mni, description)


def read_target(path: Path) -> Target:
    """Return the target of `--template FILE`, resampled to 2 mm in the file's coordinates.

    Parameters
    ----------
    path
        A 4D image with gray matter first and white matter second.
    """
    file_grid = ImageFile.open(path).read_grid(8)
    brain = read_template(path, file_grid).sum(axis=0)
    mni_brain = mni.load_mni_template().tissues.sum(axis=0)
    offset = _compute_box_center(brain, file_grid) - _compute_box_center(mni_brain, mni.GRID)
    affine = mni.GRID.affine.copy()
    if np.abs(offset).max() > MAX_OFFSET_MM and not file_grid.matches(mni.GRID):
        affine[:3, 3] += 2 * np.rint(offset / 2)
    grid = VolumeSpace(mni.GRID.shape, affine)
    return create_target(TissueTemplate(read_template(path, grid), grid), path.name)


def _compute_box_center(brain: Floats, grid: VolumeSpace) -> Floats:
    """Return the center in mm of the bounding box of the voxels that are mostly brain."""
    positions = grid.compute_positions(np.flatnonzero(brain > 0.5))
    return (positions.min(axis=0) + positions.max(axis=0)) / 2
