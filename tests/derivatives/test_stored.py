"""Header checks and migrations of a versioned format."""

import json

import pytest
from msgspec import Struct

from bids_wrapi.derivatives.stored import StoredFormat
from bids_wrapi.errors import DataError


class Size(Struct):
    millimeters: int


def migrate_to_centimeters(content):
    return {"centimeters": 100 * content["meters"]}


def migrate_to_millimeters(content):
    return {"millimeters": 10 * content["centimeters"]}


def read_size(path, **content):
    path.write_text(json.dumps({"format": "size"} | content))
    size_format = StoredFormat("size", Size, (migrate_to_centimeters, migrate_to_millimeters), "")
    with size_format.open_record(path) as record:
        return record.millimeters


def test_open_record_migrates_from_every_version(tmp_path):
    path = tmp_path / "size.json"
    assert read_size(path, format_version=1, meters=2) == 2000
    assert read_size(path, format_version=2, centimeters=2) == 20
    assert read_size(path, format_version=3, millimeters=2, unknown_key=1) == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format": "other"}, "json is not a size"),
        ({"format_version": 4}, "reads up to version 3"),
        ({"format_version": 0, "centimeters": 1}, "is damaged"),
        ({"format_version": "3"}, "is damaged"),
        ({"format_version": 3, "millimeters": "2"}, r"is damaged.*\$\.millimeters"),
    ],
)
def test_open_record_reports_invalid_file(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_size(tmp_path / "size.json", **content)
