"""Atlas tables with more names than the image has labels."""

import nibabel as nib
import numpy as np
import pytest

from bids_wrapi.errors import DataError
from bids_wrapi.spaces.atlas import load_atlas


def write_atlas(directory, labels, indices, name_of_zero="Background"):
    values = np.resize([0, *labels], (6, 6, 6)).astype("i2")
    nib.save(nib.Nifti1Image(values, np.diag([9.0, 9, 9, 1])), directory / "parcels.nii")
    rows = [f"{index}\t{f'area{index}' if index else name_of_zero}\n" for index in indices]
    (directory / "parcels.tsv").write_text("index\tname\n" + "".join(rows))
    return directory / "parcels.nii"


@pytest.mark.parametrize(
    ("labels", "indices", "name_count"),
    [
        (range(1, 7), range(1, 8), 7),
        (range(1, 7), range(10), 9),
        ([1, 2, 3, 5, 6, 7, 8, 9, 10], range(1, 15), 14),
        (range(1, 101), range(1, 401), 400),
    ],
)
def test_load_atlas_rejects_surplus_trailing_names(tmp_path, labels, indices, name_count):
    message = f"has {name_count} names, but parcels.nii has {len(labels)} labels"
    with pytest.raises(DataError, match=message):
        load_atlas(write_atlas(tmp_path, labels, indices))

    remaining = [index for index in indices if index <= max(labels)]
    assert load_atlas(write_atlas(tmp_path, labels, remaining)).names[6] == "area6"


def test_load_atlas_rejects_table_with_a_region_at_index_zero(tmp_path):
    with pytest.raises(DataError, match="index 0 is 'Frontal Pole'"):
        load_atlas(write_atlas(tmp_path, range(1, 7), range(7), "Frontal Pole"))


@pytest.mark.parametrize(
    "name", ["Unknown", "???", "Clear Label", "null", "", "no_label", "others"]
)
def test_load_atlas_accepts_background_row(tmp_path, name):
    assert list(load_atlas(write_atlas(tmp_path, [1, 2], range(3), name)).names) == [1, 2]


# The fingerprints are those of the released version, which stored summaries hold.
@pytest.mark.parametrize(
    ("labels", "indices", "name_count", "fingerprint"),
    [
        pytest.param(
            [1, 2, 4, 5, 6, 8], range(9), 8, "2e098120ef828819", id="lost interior regions"
        ),
        pytest.param(
            [1, 2, 3, 4, 6, 7], range(1, 9), 8, "1102c3ec68feea61", id="lost also the last"
        ),
        pytest.param([11, 12, 21], [11, 12, 21, 22], 4, "edde2a082af94561", id="shared gaps"),
        pytest.param([3, 9], range(1, 21), 2, "9557656d314697ba", id="subset"),
        pytest.param(
            [1, 2, 3], [*range(9), *range(1000, 1009)], 3, "f1ed510d602517c6", id="lookup table"
        ),
    ],
)
def test_load_atlas_accepts_aligned_surplus_names(
    tmp_path, labels, indices, name_count, fingerprint
):
    atlas = load_atlas(write_atlas(tmp_path, labels, indices))

    assert [atlas.names[label] for label in labels] == [f"area{label}" for label in labels]
    assert len(atlas.names) == name_count
    assert atlas.fingerprint == fingerprint
