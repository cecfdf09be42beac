import numpy as np
import pytest
from scipy.spatial.distance import cdist

from bids_wrapi.errors import UsageError
from bids_wrapi.features.spheres import Spheres
from bids_wrapi.spaces.volume import VolumeSpace

SHEARED = np.array([[-2, 1, 0, 5], [0, 2.5, 0.7, 0], [0.3, 0, 4, 9], [0, 0, 0, 1]])


@pytest.mark.parametrize("affine", [np.diag([2.0, 2, 2, 1]), SHEARED])
@pytest.mark.parametrize("shape", [(9, 7, 6), (8, 9, 1)])
def test_find_members_matches_pairwise_distances(affine, shape):
    grid = VolumeSpace(shape, affine)
    voxels = np.flatnonzero(np.random.default_rng(0).random(grid.size) < 0.7)
    positions = grid.compute_positions(voxels)
    expected = [np.flatnonzero(row <= 6.001).tolist() for row in cdist(positions, positions)]

    members = Spheres.from_mask(grid, voxels, None).find_members(slice(None))

    assert [sorted(row[row >= 0]) for row in members] == expected


@pytest.mark.parametrize("radius", [0.5, 20])
def test_from_mask_rejects_spheres_of_one_or_too_many_voxels(radius):
    with pytest.raises(UsageError, match="--searchlight-radius"):
        Spheres.from_mask(VolumeSpace((50, 50, 50), np.eye(4)), np.arange(9), radius)
