"""The bundled atlases and their resampling."""

import numpy as np
from nilearn import image as nilearn_image
from numpy.testing import assert_array_equal

from bids_wrapi.spaces.atlas import BUNDLED_DIRECTORY, load_atlas
from bids_wrapi.spaces.volume import VolumeSpace


def test_atlas_resampling_matches_nilearn():
    affine = np.array(
        [[-3, 0.2, 0, 80.1], [0.2, 3, 0.1, -110.3], [0, -0.1, 3, -60.2], [0, 0, 0, 1]]
    )
    affine[:3, 3] += 0.013  # no voxel centre falls exactly between two of the atlas's
    grid = VolumeSpace((50, 60, 40), affine)
    expected = nilearn_image.resample_img(
        BUNDLED_DIRECTORY / "aal.nii.gz", affine, grid.shape, "nearest"
    )
    assert_array_equal(
        grid.unflatten(load_atlas("aal").resample(grid).volume), expected.get_fdata()
    )


def test_load_atlas_reads_bundled_atlases():
    aal, brodmann = load_atlas("aal"), load_atlas("brodmann")
    assert len(aal.names) == 116
    i, j, k = np.rint(np.linalg.inv(aal.space.affine) @ [-38, 6, 2, 1])[:3].astype(int)
    assert aal.names[aal.space.unflatten(aal.volume)[i, j, k]] == "Insula_L"
    assert 48 not in brodmann.volume
    assert set(np.unique(brodmann.volume)) == {0, *brodmann.names}
