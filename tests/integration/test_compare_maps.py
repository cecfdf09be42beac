"""bids_wrapi-compare on maps from other tools."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.study import AGING_REGIONS
from tests.helpers import read_tsv

ANATOMY = load_anatomy(10)
LABELS = ANATOMY.atlas.volume[ANATOMY.voxels]


def save_map(path, values, anatomy=ANATOMY, outside=0.0):
    """Save `values` at the anatomy's voxels, as a 4D image if it has several rows."""
    flat = np.full((*values.shape[:-1], anatomy.grid.size), outside, "f4")
    flat[..., anatomy.voxels] = values
    volumes = flat.T.reshape(*anatomy.grid.shape, *values.shape[:-1], order="F")
    nib.save(nib.Nifti1Image(volumes, anatomy.grid.affine), path)
    return path


def test_compare_ranks_dense_and_sparse_maps(tmp_path, compare):
    rng, planted = np.random.default_rng(0), ANATOMY.get_region_mask(AGING_REGIONS)
    dense = rng.normal(size=len(LABELS)) + 3 * planted
    sparse = dense * (np.abs(dense) > 2)
    inputs = save_map(tmp_path / "dense.nii.gz", dense), save_map(tmp_path / "lasso.nii", sparse)

    log, directory = compare(*inputs, "--atlas", "aal", "brodmann", report=True)

    nw = [pd.Series(np.abs(values)).groupby(LABELS).mean() for values in (dense, sparse)]
    for name, expected in zip(("dense", "lasso"), nw, strict=True):
        table = read_tsv(directory / f"atlas-AAL_desc-{name}_regions.tsv").set_index("index")
        assert_allclose(table["nw"][expected.index], expected, rtol=1e-6)
    a, b = (scores.drop(0).to_numpy() for scores in nw)
    opposed = ((a[:, None] > a) & (b[:, None] < b)).sum() / (len(a) * (len(a) - 1) / 2)
    pair = read_tsv(directory / "atlas-AAL_comparisons.tsv").iloc[0]
    assert pair["distance"] == pytest.approx(opposed)
    assert np.isnan(pair["p_similar"])
    for message in (
        "no p-value without permutations",
        "Zeros count as values in lasso",
        "tied in lasso",
    ):
        assert message in log
        assert message in (directory / "report.html").read_text("utf-8")


def test_compare_requires_mask_for_ambiguous_zeros(tmp_path, compare):
    dense = np.random.default_rng(0).normal(size=len(LABELS))
    inputs = (
        save_map(tmp_path / "a.nii", dense),
        save_map(tmp_path / "b.nii", dense * (abs(dense) > 0.5)),
    )
    assert "Give --mask" in compare(*inputs, code=65)[0]
    _, directory = compare(*inputs, "--mask", save_map(tmp_path / "mask.nii", 1 + 0 * dense))
    assert read_tsv(directory / "atlas-AAL_comparisons.tsv")["distance"][0] > 0


def test_compare_counts_only_scores_above_threshold(tmp_path, compare):
    accuracy = (
        0.5
        + 0.3 * ANATOMY.get_region_mask(("Insula_L",))
        - 0.4 * ANATOMY.get_region_mask(("Insula_R",))
    )
    _, directory = compare(save_map(tmp_path / "a.nii", accuracy, outside=np.nan), "--above", "0.5")
    table = read_tsv(directory / "atlas-AAL_desc-a_regions.tsv").set_index("name")
    assert table["percent"]["Insula_L"] == 100


def test_compare_gives_calibrated_p_values_across_grids(tmp_path, compare):
    rng, p = np.random.default_rng(0), []
    for effect in [1.5] + [0] * 12:
        files = []
        for name, anatomy in (("a", ANATOMY), ("b", load_anatomy(12))):
            noise = 1 + anatomy.atlas.volume[anatomy.voxels] % 3  # alike in both, signal or not
            maps = rng.normal(size=(40, len(noise)))
            maps[0] += effect * (anatomy.atlas.volume[anatomy.voxels] % 2)
            files += [
                save_map(tmp_path / f"{name}{n}.nii", maps[rows] * noise, anatomy)
                for n, rows in enumerate((0, slice(1, None)))
            ]
        _, directory = compare(*files[::2], "--permuted", *files[1::2])
        p.append(
            read_tsv(directory / "atlas-AAL_comparisons.tsv")[["p_similar", "p_similar_z"]].iloc[0]
        )
    assert p[0]["p_similar_z"] == 1 / 40
    assert all(stats.kstest(column, "uniform").pvalue > 0.001 for column in np.transpose(p[1:]))

    assert "one 4D file" in compare(*files[::2], "--permuted", files[1], code=64)[0]
    assert "on the grid of its map" in compare(*files[::2], "--permuted", *files[3::-2], code=65)[0]
    assert "not both" in compare(files[0], "x.json", code=64)[0]
