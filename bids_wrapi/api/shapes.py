"""Shapes from scalar momentum."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import nibabel as nib
import numpy as np

from bids_wrapi.api.images import Image, ensure_image_file
from bids_wrapi.errors import DataError
from bids_wrapi.spaces.images import ImageFile


class Shape(NamedTuple):
    """A deformed template, in the template's coordinates.

    Attributes
    ----------
    tissues : shape (x, y, z, 2)
        Gray and white matter.
    displacement : shape (x, y, z, 3)
        From each point of the template to the same point of the shape, in RAS mm.
    """

    tissues: nib.Nifti1Image
    displacement: nib.Nifti1Image


def shoot_momentum(momentum: Image, template: Image | None = None) -> Shape:
    """Deform a template by the geodesic that a scalar momentum generates.

    Parameters
    ----------
    momentum : shape (x, y, z, 2)
        A scan's `desc-shootingMomentum_morph` image, or a linear combination of those and of an
        analysis's `direction` image.
    template
        The `desc-tissues_morph` image that the scans were registered to; by default MNI's.
    """
    from bids_wrapi.preprocessing.t1w.targets import create_mni_target, read_target
    from bids_wrapi.spaces.deformation import compute_jacobian

    with TemporaryDirectory() as directory:
        values, grid = ImageFile.open(ensure_image_file(momentum, Path(directory))).read_components(
            2
        )
        if template is None:
            target = create_mni_target()
        else:
            target = read_target(ensure_image_file(template, Path(directory)))
    shooting = target.solver.template
    if len(values) != 2 or not grid.matches(shooting.grid):
        raise DataError(
            f"momentum has {len(values)} volumes of {grid}.\nGive 2 on the grid {shooting.grid}."
        )
    with np.errstate(all="ignore"):
        displacement = shooting.shoot_momentum(values).displacement
        jacobian = compute_jacobian(shooting.compute_points(displacement), grid)
    if not jacobian.min() > 0:
        raise DataError(
            "The geodesic of this momentum folds.\nScale it down, and check that template is the "
            "one that it was computed with."
        )
    tissues = shooting.deform_tissues(displacement)
    return Shape(grid.to_image(tissues), grid.to_image(shooting.upsample(displacement).T))
