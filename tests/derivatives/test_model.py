"""Round trips and validation of saved models."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bids_wrapi.derivatives.model import get_model_path, read_model, write_model
from bids_wrapi.derivatives.saved import HeldOutSample, Uncertainty
from bids_wrapi.derivatives.schemas import migrate_model_to_version_2
from bids_wrapi.errors import DataError
from bids_wrapi.model_selection.calibration import ErrorScale

MODELS = Path(__file__).parents[1] / "data" / "acd0f77" / "models"


@pytest.mark.parametrize("name", sorted(path.name for path in MODELS.iterdir()))
def test_write_model_reproduces_released_keys_and_arrays(name, tmp_path):
    write_model(tmp_path, read_model(MODELS / name))

    paths = [get_model_path(tmp_path), get_model_path(MODELS / name)]
    actual, expected = (json.loads(path.read_bytes()) for path in paths)
    for key in expected.keys() - {"arrays_sha256", "written_by", "format_version"}:
        assert actual[key] == expected[key]
    assert (actual["new_site_gain"], actual["class_means"]) == (1, None)
    actual, expected = (dict(np.load(path.with_suffix(".npz"))) for path in paths)
    assert actual.keys() == expected.keys()
    for key in expected:
        assert_array_equal(actual[key], expected[key])


def test_migrate_model_to_version_2_takes_sites_from_gap_line():
    content = json.loads(get_model_path(MODELS / "combat").read_bytes())

    migrated = migrate_model_to_version_2(content)

    assert content["format_version"] == 1
    assert (migrated["training_sites"], migrated["uncertainty"]) == (["A", "B"], None)


def test_write_model_round_trips_uncertainty(tmp_path):
    scale = ErrorScale(1.0, {"A": 2.0}, None)
    expected = Uncertainty(0.5, scale, scale._replace(new_site=3.0), {"key": HeldOutSample(4, 5)})

    write_model(tmp_path, replace(read_model(MODELS / "combat"), uncertainty=expected))

    assert read_model(tmp_path).uncertainty == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intercept": [1.0, 2.0]}, r"weights has shape \(1, 12\), expected \(2, 12\)"),
        ({"in_maps": [[0.0]]}, r"in_maps has shape \(1, 1\), expected \(2, 1\)"),
        ({"threshold": []}, "threshold has shape"),
        ({"class_means": [[1.0]]}, "class_means has shape"),
        ({"site": {"name": "site", "categories": ["A"], "means": [0.5, 0.5]}}, "means of site"),
        ({"uncertainty": {"probability": {"slope": 1, "intercepts": [0]}}}, "intercepts has shape"),
        ({"uncertainty": {"output_sd": -1}}, "output_sd"),
        ({"mean_target": None}, "mean_target"),
        ({"arrays_sha256": ""}, "checksum"),
    ],
)
def test_read_model_names_invalid_key(tmp_path, change, message):
    path = get_model_path(shutil.copytree(MODELS / "combat_classes", tmp_path / "model"))
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format_version": 2} | change))
    with pytest.raises(DataError, match=f"is damaged.*{message}"):
        read_model(path)
