"""Round trips and validation of site summaries."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from bids_wrapi.derivatives.summary import read_summary, write_summary
from bids_wrapi.errors import DataError

RELEASED = Path(__file__).parents[1] / "data" / "acd0f77" / "summaries" / "A.json"


def test_write_summary_reproduces_released_content(tmp_path):
    path = tmp_path / "summary.json"
    write_summary(path, read_summary(RELEASED))

    actual, expected = (json.loads(file.read_bytes()) for file in (path, RELEASED))
    assert actual == expected | {"written_by": actual["written_by"]}
    assert path.stat().st_size <= RELEASED.stat().st_size


def test_write_summary_rounds_to_8_digits_and_preserves_nan(tmp_path):
    shared = read_summary(RELEASED)
    (scores,) = shared.summary.regions.values()
    scores.nw[0, :2] = 1 / 3, np.nan
    write_summary(tmp_path / "summary.json", shared)

    (actual,) = read_summary(tmp_path / "summary.json").summary.regions.values()
    assert_array_equal(actual.nw[0, :2], [0.33333333, np.nan])


@pytest.mark.parametrize(
    "change",
    [{"nw": [[1.0]]}, {"nw": [[-1.0] * 117]}, {"nw": []}, {"n_features": [1]}, {"atlas": "other"}],
)
def test_read_summary_rejects_invalid_region_scores(tmp_path, change):
    content = json.loads(RELEASED.read_bytes())
    content["regions"][0] |= change
    (tmp_path / "summary.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match="is damaged"):
        read_summary(tmp_path / "summary.json")
