"""The behavior that every `Space` provides."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_wrapi.derivatives.maps import write_map
from bids_wrapi.errors import DataError
from bids_wrapi.spaces.named import ConnectomeSpace, TableSpace
from bids_wrapi.spaces.registry import from_record, open_map
from bids_wrapi.spaces.surface import SurfaceSpace
from bids_wrapi.spaces.volume import VolumeSpace

AFFINE = [[-2.0, 0, 0, 90], [0, 1.5, 0, -126], [0, 0, 2, -72.5], [0, 0, 0, 1]]
VOLUME = VolumeSpace((4, 5, 6), np.array(AFFINE))
VOLUME_RECORD = {"shape": [4, 5, 6], "affine": AFFINE}
MESHES = {"CORTEX_LEFT": 1200, "CORTEX_RIGHT": 7}
GIFTI = SurfaceSpace(False, MESHES)
CIFTI = SurfaceSpace(True, MESHES, {"THALAMUS_LEFT": [3, 9]}, VOLUME)
TABLE = TableSpace(("a", "b"))
CONNECTOME = ConnectomeSpace(("a", "b", "c"))


# Atlas fingerprints and the site summaries of the released version contain these texts.
@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (VOLUME, "4x5x6 voxels of 2x1.5x2 mm, LAS, from (90, -126, -72.5)"),
        (GIFTI, "1,200 + 7 vertices"),
        (CIFTI, "1,200 + 7 vertices and 2 voxels"),
        (TABLE, "2 columns (a, b)"),
        (CONNECTOME, "3 nodes (a, b and 1 more)"),
    ],
)
def test_get_descriptor_returns_released_text(space, expected):
    assert space.get_descriptor() == expected


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (VOLUME, VOLUME_RECORD),
        (GIFTI, {"is_cifti": False, "meshes": MESHES, "voxels": {}, "volume": None}),
        (
            CIFTI,
            {"is_cifti": True, "meshes": MESHES, "voxels": CIFTI.voxels, "volume": VOLUME_RECORD},
        ),
        (TABLE, {"columns": ["a", "b"]}),
        (CONNECTOME, {"nodes": ["a", "b", "c"]}),
    ],
)
def test_to_record_returns_released_json(space, expected):
    assert json.loads(json.dumps(space.to_record())) == expected
    assert from_record(expected).matches(space)


@pytest.mark.parametrize(
    ("space", "name", "transform"),
    [
        (VOLUME, "x_relmat.nii.gz", np.asarray),
        (GIFTI, "hemi-R_x_relmat.shape.gii", np.asarray),
        (CIFTI, "x_relmat.dscalar.nii", np.asarray),
        (CONNECTOME, "x_relmat.tsv", np.arctanh),
    ],
)
def test_read_map_inverts_write_map(tmp_path, space, name, transform):
    flat = np.random.default_rng(0).uniform(-0.9, 0.9, space.size).astype("f4")
    write_map(tmp_path / "x_relmat", space, flat, np.ones(space.size, bool))
    values, actual_space = open_map(tmp_path / name)[1]()
    assert actual_space.matches(space)
    assert_allclose(values[0], transform(flat), rtol=1e-6)


@pytest.mark.parametrize(
    ("space_class", "values", "expected"),
    [
        (TableSpace, [1, 2, 3], [2, 3, 0, 1]),
        # From the edges ca, cb, ab to ab, ad, ac, bd, bc, dc.
        (ConnectomeSpace, [1, 2, 3], [3, 0, 1, 0, 2, 0]),
    ],
)
def test_align_map_matches_names_and_fills_missing_with_zero(space_class, values, expected):
    target = space_class(("a", "b", "d", "c"))
    aligned = target.align_map(np.array([values]), space_class(("C", "A", "B")), is_binary=False)
    assert_array_equal(aligned, [expected])


def test_matches_distinguishes_table_from_connectome():
    assert not TableSpace(CONNECTOME.names).matches(CONNECTOME)


@pytest.mark.parametrize("text", ["", "a\tb", "a\ta\tb\n1\t.1\t.2\n.1\t1\t.3\n.2\t.3\t1\n"])
def test_read_map_rejects_connectome_without_distinct_nodes(tmp_path, text):
    (tmp_path / "relmat.tsv").write_text(text)
    with pytest.raises(DataError, match="Give a square table"):
        open_map(tmp_path / "relmat.tsv")[1]()
