"""The bundled MNI template, whose grid all registrations use."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from nibabel.affines import from_matvec

from bids_wrapi.array_types import Floats
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.volume import VolumeSpace

SPACE_LABEL = "MNI152NLin2009aSym"
TEMPLATE_PATH = Path(__file__).with_name("data") / "icbm152.nii.gz"
# Velocities are periodic, so the grid has a margin of 10 mm or more around the brain.
GRID = VolumeSpace((96, 108, 90), from_matvec(2 * np.eye(3), [-96.0, -126.0, -82.0]))


class MniTemplate(NamedTuple):
    """The ICBM152 2009a symmetric template on `GRID`.

    Attributes
    ----------
    t1w : shape (GRID.size,)
        Skull-stripped, from 0 to 1.
    tissues : shape (2, GRID.size)
        Gray and white matter probabilities.
    brain : shape (GRID.size,)
        The fraction of each voxel that is inside the brain mask.
    """

    t1w: Floats
    tissues: Floats
    brain: Floats


@cache
def load_mni_template() -> MniTemplate:
    """Read the bundled template.

    Returns
    -------
    template
        Shared between callers, who must not modify its arrays.
    """
    volumes = ImageFile.open(TEMPLATE_PATH).read_components(4)[0]
    return MniTemplate(volumes[0], volumes[1:3], volumes[3])


@cache
def compute_brain_distance() -> Floats:
    """Compute each voxel's distance from the template's brain mask.

    Returns
    -------
    distance : shape (GRID.size,)
        In mm; negative inside the mask.
    """
    from scipy.ndimage import distance_transform_edt

    is_brain = GRID.unflatten(load_mni_template().brain > 0.5)
    outside = distance_transform_edt(~is_brain, GRID.voxel_sizes)
    inside = distance_transform_edt(is_brain, GRID.voxel_sizes)
    return np.ravel(outside - inside, order="F").astype(np.float32)
