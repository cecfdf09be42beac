"""Transform files that ANTs and nitransforms read."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.io.atomic import write_atomically
from bids_wrapi.spaces.volume import VolumeSpace

_TO_LPS = np.diag([-1.0, -1, 1, 1])


def write_composite(path: Path, steps: Sequence[Floats | tuple[Floats, VolumeSpace]]) -> None:
    """Write an ITK composite transform in HDF5, converting from RAS to LPS coordinates.

    Parameters
    ----------
    steps
        Affines of shape (4, 4), or pairs of a displacement in mm, shape (grid.size, 3), and its
        grid. The last step is applied first.
    """
    import h5py

    with write_atomically(path) as temporary, h5py.File(temporary, "w") as file:
        file["TransformGroup/0/TransformType"] = [b"CompositeTransform_float_3_3"]
        for number, step in enumerate(steps, start=1):
            if isinstance(step, tuple):
                name = b"DisplacementFieldTransform_float_3_3"
                displacement, grid = step
                in_lps = _TO_LPS @ grid.affine
                sizes = grid.voxel_sizes
                fixed = np.r_[grid.shape, in_lps[:3, 3], sizes, (in_lps[:3, :3] / sizes).ravel()]
                parameters = (displacement * np.diag(_TO_LPS)[:3]).ravel()
            else:
                name = b"AffineTransform_float_3_3"
                in_lps = _TO_LPS @ step @ _TO_LPS
                fixed = np.zeros(3)
                parameters = np.r_[in_lps[:3, :3].ravel(), in_lps[:3, 3]]
            group = file.create_group(f"TransformGroup/{number}")
            group["TransformType"] = [name]
            group["TransformFixedParameters"] = fixed
            group["TransformParameters"] = parameters.astype(np.float32)
