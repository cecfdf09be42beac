"""Conversion of in-memory images to the files that the workflows read."""

import os
from pathlib import Path
from typing import TypeAlias

import nibabel as nib
import numpy as np
from nibabel.spatialimages import SpatialImage

from bids_wrapi.errors import UsageError
from bids_wrapi.io.atomic import write_atomically
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.spaces.images import require_orientation

PathLike: TypeAlias = str | os.PathLike[str]
Image: TypeAlias = PathLike | SpatialImage


def ensure_image_file(image: Image, directory: Path) -> Path:
    """Return the absolute path of an image, saving it first if it is in memory.

    Parameters
    ----------
    image
        A path, or a nibabel volume with a known orientation.
    directory
        Where to save it, as float32 NIfTI named by a fingerprint of its content.
    """
    if isinstance(image, str | os.PathLike):
        return Path(image).expanduser().absolute()
    if not isinstance(image, SpatialImage) or image.affine is None:
        raise UsageError(
            f"A {type(image).__name__} is not an image with an affine.\n"
            "Give a path, or a nibabel volume with an affine."
        )
    require_orientation(image, image.get_filename() or "An image")
    values = np.asarray(image.dataobj, np.float32)
    path = directory / f"{compute_fingerprint(values, values.shape, image.affine)}.nii"
    with write_atomically(path) as partial:
        nib.save(nib.Nifti1Image(values, image.affine), partial)
    return path
