"""Region rankings of arbitrary maps."""

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import kendalltau

from bids_wrapi import api


def test_rank_map_rejects_image_without_orientation(images, tmp_path):
    nib.save(nib.AnalyzeImage(images[0].get_fdata(), images[0].affine), tmp_path / "plain.img")
    with pytest.raises(api.UserError, match="which side is left"):
        api.rank_map(nib.load(tmp_path / "plain.img"))


def test_rank_map_matches_region_means_and_kendall_tau(images):
    labels = np.indices(images[0].shape)[2] // 3 * (images[0].get_fdata() != 0)
    atlas = nib.Nifti1Image(labels.astype("i2"), images[0].affine)
    a, b = (api.rank_map(image, atlas).query("index > 0") for image in images[:2])
    means = [images[0].get_fdata()[labels == index].mean() for index in a["index"]]
    assert_allclose(a["nw"], means, rtol=1e-6)
    tau = kendalltau(*(item.sort_values("index")["nw"] for item in (a, b))).statistic
    assert api.ranking_distance(a, b) == pytest.approx((1 - tau) / 2)
