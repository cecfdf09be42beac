"""Atlas lookup tables, and the check that an atlas is in the space of the maps."""

import nibabel as nib
import numpy as np
import pytest

from bids_wrapi.errors import DataError
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.spaces.atlas import load_atlas
from bids_wrapi.spaces.choice import load_atlases
from bids_wrapi.spaces.fit import resample_atlas
from bids_wrapi.spaces.volume import VolumeSpace

ANATOMY = load_anatomy(10)


def save_atlas(path, region_count):
    flat = np.zeros(ANATOMY.grid.size, "f4")
    flat[ANATOMY.voxels] = 1 + ANATOMY.atlas.volume[ANATOMY.voxels] % region_count
    nib.save(ANATOMY.grid.to_image(flat), path)
    return path


def make_transformed_grid(shift=(0, 0, 0), scale=1.0):
    affine = np.diag([scale] * 3 + [1]) @ ANATOMY.grid.affine
    affine[:3, 3] += shift
    return VolumeSpace(ANATOMY.grid.shape, affine)


@pytest.mark.parametrize(
    ("grid", "space", "reason"),
    [
        (make_transformed_grid((98, 134, 72)), "", "mm apart"),
        (make_transformed_grid((0, 40, 30)), "", "mm apart"),
        (make_transformed_grid(scale=0.1), "", "sizes in mm"),
        (ANATOMY.grid, "MNIInfant", "they are in MNIInfant"),
    ],
)
def test_resample_atlas_rejects_maps_in_another_space(grid, space, reason):
    with pytest.raises(DataError, match=reason):
        resample_atlas(load_atlas("aal"), grid, ANATOMY.voxels, space, "them")


def test_resample_atlas_accepts_partial_brain_and_full_field_of_view():
    atlas, (x, _, z) = load_atlas("brodmann"), ANATOMY.grid.compute_positions(ANATOMY.voxels).T
    for voxels in (
        *(ANATOMY.voxels[part] for part in (x < 0, z > 40, z < -20)),
        np.arange(ANATOMY.grid.size),
    ):
        assert (
            0
            < resample_atlas(
                atlas, make_transformed_grid((3, 3, 3)), voxels, "IXI549Space", ""
            ).compute_coverage(voxels)
            < 1
        )


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("atlas-x_res-1_dseg.tsv", "index\tname\tcolor\n1\tLeft one\t#fff\n2\tArea 44\t#000\n"),
        ("atlas-x_dseg.tsv", "index\tlabel\n0\tBackground\n1\tLeft one\n2\tArea 44\n"),
        ("atlas-x_res-1_dseg.csv", "1,Left one\n2,Area 44\n"),
        ("atlas-x_res-1_dseg.nii.txt", "1 Left one 2001\r\n2 Area 44 2002\r\n\r\n"),
        (
            "atlas-x_res-1_dseg.txt",
            '# ITK-SNAP\n 1 255 0 0 1 1 1 "Left one"\n 2 0 9 0 1 1 1 "Area 44"',
        ),
        ("other.txt", "1 Left one 1\n2 Area 44 1 2 3 0 # comment\n"),
        ("other.tsv", "1\tLeft one\t7\n2\tArea 44\n"),
        ("other.lut", "1 0.1 0.2 0.3 Left one\n2 0.1 0.2 0.3 Area 44\n"),
        (
            "other.txt",
            "# FreeSurfer\n"
            + "".join(
                f"{n}  {name}   9 9 9  0\n"
                for n, name in enumerate(["Unknown", "Left one", "Area 44", *"abc"])
            ),
        ),
    ],
)
def test_load_atlases_reads_names_from_bids_and_lookup_tables(tmp_path, table, text):
    image = save_atlas(tmp_path / "atlas-x_res-1_dseg.nii.gz", 2)
    (tmp_path / table).write_bytes(text.encode())
    (atlas,) = load_atlases((image, tmp_path / table) if table.startswith("other") else (image,))
    assert atlas.names == {1: "Left one", 2: "Area 44"}


def test_load_atlas_keeps_commas_and_disambiguates_duplicate_names(tmp_path):
    image = save_atlas(tmp_path / "x.nii", 3)
    (tmp_path / "x.txt").write_text("1\tCingulate, anterior\n2\tInsula\n3\tInsula\n")
    assert load_atlas(image).names == {1: "Cingulate, anterior", 2: "Insula_2", 3: "Insula_3"}
