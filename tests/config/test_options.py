"""Validation of option values against their declarations."""

import re
from pathlib import Path

import pytest

from bids_wrapi.config.loading import parse_option_value
from bids_wrapi.config.options import OPTIONS
from bids_wrapi.errors import UsageError


def test_every_option_is_used():
    source = "".join(
        p.read_text("utf-8") for p in Path(__file__).parents[2].glob("bids_wrapi/**/*.py")
    )
    assert [name for name in OPTIONS if not re.search(rf"(settings|options)\.{name}", source)] == []


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("svm_c", ".5", 0.5),
        ("svm_c", "1E-6", 1e-6),
        ("smoothing", "8", 8.0),
        ("seed", "007", 7),
        ("seed", "4294967295", 2**32 - 1),
        ("repeats", "Samples", "samples"),
        ("nonlinear_only", "False", False),
        ("dry_run", "True", True),
        ("target", "Age", "Age"),
        ("classes", "null", "null"),
        ("machine", "GP", "gp"),
        ("machine", "my_estimator2", "my_estimator2"),
        ("harmonize", "covbat", "covbat"),
        ("mem", "1.5G", 1536),
    ],
)
def test_parse_option_value_converts_valid_text(name, text, expected):
    actual = parse_option_value(name, text)
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("smoothing", "51", "a number from 0 to 50"),
        ("smoothing", "nan", "a number from 0 to 50"),
        ("svm_c", "0", "a number from 1e-06 to 1e+06"),
        ("seed", "1.5", "an integer from 0 to 4,294,967,295"),
        ("nprocs", "0", "an integer from 1 to 4,096"),
        ("standardize", "some", "one of tables, all, none"),
        ("dry_run", "maybe", "one of true, false"),
        ("target", "", "non-empty text"),
        ("machine", "a b", "a name that --help lists"),
        ("mask", "", "a path"),
    ],
)
def test_parse_option_value_names_option_value_location_and_expectation(name, text, expected):
    with pytest.raises(UsageError) as raised:
        parse_option_value(name, text, " in c.toml")
    flag = name.replace("_", "-")
    assert str(raised.value) == f"--{flag} in c.toml is '{text}', but must be {expected}."
