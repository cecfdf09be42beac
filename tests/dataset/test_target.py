"""Missing-value markers, implausible numbers, units and the spellings of levels."""

import numpy as np
import pytest

from bids_wrapi.cli.main import build_parser
from bids_wrapi.dataset.samples import build_samples
from bids_wrapi.dataset.target import make_saved_target_reader
from bids_wrapi.errors import DataError
from tests.table_helpers import AGES, load_cohort, load_samples, simulate_measures, write_dataset

THICKNESS = simulate_measures()["roi0"]


@pytest.mark.parametrize("options", [{"target": "income"}, {"confounds": "income"}])
def test_read_numbers_rejects_undeclared_codes(tmp_path, options):
    write_dataset(tmp_path, income=[777, 3, 777, *[1, 2, 4, 5, 7, 8, 10] * 3])
    with pytest.raises(DataError, match=r"(?s)income is 777 for sub-01, sub-03.*--missing-values"):
        load_samples(tmp_path, **options)
    assert len(load_samples(tmp_path, **options, missing_values="777.0").table) == 22
    assert len(load_samples(tmp_path, **options, valid_values="income=777").table) == 24


def test_read_column_scopes_missing_values_to_one_column(tmp_path):
    write_dataset(tmp_path, dx=[9, 9, *[0, 1] * 11], age=[*range(5, 17)] * 2)
    samples = load_samples(tmp_path, target="dx", confounds="age", missing_values="DX=9")
    assert (samples.classes, len(samples.table)) == (("1", "0"), 22)


def test_read_column_applies_missing_values_to_selections_sites_and_families(tmp_path):
    write_dataset(tmp_path, iq=[5, *AGES[1:]], site=[5, 1, 2] * 8, fam_id=[5] * 12 + [6, 7] * 6)
    samples = load_samples(tmp_path, missing_values=[5], select="iq=..100")
    assert samples.excluded == [("sub-01", "no value of iq to select by")]
    assert set(samples.table["site"]) == {"", "1", "2"}
    assert len(set(samples.groups)) == 11 + 2


def test_select_rows_rejects_codes_in_a_range(tmp_path):
    write_dataset(tmp_path, iq=[-9999, *AGES[1:]])
    assert len(load_samples(tmp_path, select="iq=0..100").table) == 23
    with pytest.raises(DataError, match="iq is -9999 for sub-01"):
        load_samples(tmp_path, select="iq=..100")


def test_build_parser_accepts_negative_missing_values():
    arguments = ["in", "out", "group", "--missing-values", "-9999", "-1.5", "-", "--target", "x"]
    assert build_parser().parse_args(arguments).missing_values == ["-9999", "-1.5", "-"]


def test_read_measures_rejects_undeclared_codes(tmp_path):
    write_dataset(tmp_path, {"Cuneus": [*THICKNESS[:4], -9999, *THICKNESS[5:]]})
    with pytest.raises(DataError, match="Cuneus is -9999 for sub-05"):
        load_samples(tmp_path)
    row = load_samples(tmp_path, missing_values=-9999).maps["ct"][4][0].row
    assert list(np.isnan(row.values)) == [False] * 4 + [True]


@pytest.mark.parametrize("marker", ["NA", "NaN", "-", ".", "?", "-9999", "999", "#N/A", "Unknown"])
def test_exclude_missing_levels_drops_markers(tmp_path, marker):
    write_dataset(tmp_path, group=[marker] * 14 + ["AD", "CN"] * 5)
    samples = load_samples(tmp_path, target="group")
    assert (samples.classes, len(samples.table)) == (("AD", "CN"), 10)
    assert list(load_samples(tmp_path, confounds="group").confounds["group"]) == ["AD", "CN"] * 5


@pytest.mark.parametrize(
    ("name", "levels", "options"),
    [
        ("treatment", ["drug", "None"], {}),
        ("amyloid", ["+", "-"], {}),
        ("site", ["EU", "NA"], {}),
        ("region", ["EU", "NA"], {"classes": ["EU", "NA"]}),
        ("region", ["EU", "NA"], {"valid_values": "NA"}),
        ("stage", ["1a", "1d", "2d"], {}),
        ("field", ["1.5T", "3T", "7T"], {}),
        ("dose", ["10mg", "20mg", "placebo"], {}),
    ],
)
def test_read_target_keeps_levels_that_resemble_markers(tmp_path, name, levels, options):
    write_dataset(tmp_path, **{name: (levels * 12)[:24]})
    samples = load_samples(tmp_path, target=name, **options)
    assert (list(samples.classes), samples.excluded) == (levels, [])


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([f"{20 + index % 6:03d}Y" for index in range(24)], [20, 21, 22, 23, 24, 25] * 4),
        ([*AGES[:-1], "89+"], [*AGES[:-1], 89]),
    ],
)
def test_read_target_parses_ages_with_suffixes(tmp_path, texts, expected):
    write_dataset(tmp_path, age=texts)
    samples = load_samples(tmp_path)
    assert (samples.classes, list(samples.target)) == ((), expected)


def test_get_level_key_equates_bids_spellings(tmp_path):
    write_dataset(
        tmp_path,
        sex=["M", "F", "O", "male", "Female", "other"] * 4,
        handedness=["L", "R", "left", "RIGHT"] * 6,
    )
    assert list(load_samples(tmp_path, target="sex").target) == [1, 0, 2] * 8
    assert list(load_samples(tmp_path, target="sex", classes=["male", "f"]).target) == [0, 1] * 8
    assert len(load_samples(tmp_path, select="handedness=left").table) == 12
    cohort = load_cohort(tmp_path, target="sex", select="sex=m,female")
    reader = make_saved_target_reader({"Male": ["Male"], "Female": ["Female"]})
    assert list(build_samples(cohort, cohort.settings, reader).target) == [0, 1] * 8
