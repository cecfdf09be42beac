"""Labels and notes in the comparison of summaries."""

from dataclasses import replace
from pathlib import Path

import pytest

from bids_wrapi.analyses.consortium.summaries import compare_summaries
from bids_wrapi.derivatives.summary import read_summary, write_summary
from bids_wrapi.errors import UsageError

RELEASED = Path(__file__).parents[2] / "data" / "acd0f77" / "summaries"


def write_variants(directory, **changes):
    """Write both released summaries; each of `changes` has a field's two new values."""
    files = []
    for index, name in enumerate(["A.json", "B.json"]):
        fields = {field: values[index] for field, values in changes.items()}
        write_summary(directory / name, replace(read_summary(RELEASED / name), **fields))
        files.append(("", directory / name))
    return files


@pytest.mark.parametrize(
    ("candidates", "expected"),
    [
        ([["a", "x"], ["b", "y"]], ["a", "b"]),
        ([["age", "x"], ["Age", "y"]], ["x", "y"]),
        ([["age"], ["age", "y"]], ["age", "y"]),
        ([["all", "x"], ["b"]], ["x", "b"]),
    ],
)
def test_compare_summaries_selects_unique_labels(tmp_path, candidates, expected):
    consortium = compare_summaries(write_variants(tmp_path, labels=candidates))

    assert [model.label for model in consortium.models] == list(consortium.sources) == expected


def test_compare_summaries_rejects_labels_that_differ_only_in_case(tmp_path):
    with pytest.raises(UsageError, match="no unique label"):
        compare_summaries(write_variants(tmp_path, labels=[["age"], ["AGE"]]))


def test_compare_summaries_reports_only_differing_settings(tmp_path):
    settings = read_summary(RELEASED / "A.json").settings
    variants = [settings | {"machine": name} for name in ("svm", "gp")]

    consortium = compare_summaries(
        write_variants(tmp_path, labels=[["a"], ["b"]], settings=variants)
    )

    assert consortium.notes == ['The sites differ in machine: "svm" at a, "gp" at b.']
