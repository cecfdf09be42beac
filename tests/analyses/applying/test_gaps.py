"""The comparison of gaps between the values of --compare."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from statsmodels.stats.multitest import multipletests

from bids_wrapi.analyses.applying.gaps import compare_gaps
from bids_wrapi.config import Settings
from bids_wrapi.errors import UsageError
from tests.analyses.applying.helpers import make_samples


def compare(groups, shifts=0, trained=()):
    rng = np.random.default_rng(0)
    groups = np.array(groups)
    samples = make_samples(range(len(groups)))
    ages = rng.uniform(20, 80, len(groups))
    samples = replace(samples, table=samples.table.assign(group=groups), target=ages)
    gaps = rng.normal(size=len(ages)) + shifts + ((ages - 50) / 10) ** 2
    settings = Settings(target="age", compare="group", n_permutations=99)
    return compare_gaps(samples, settings, gaps, np.isin(groups, trained), ages - 50)


def test_compare_gaps_corrects_over_groups_and_skips_small_ones():
    groups = np.repeat(["AD", "CN", "MCI", "other", "rare"], [30, 30, 30, 30, 2])

    comparison, notes = compare(groups, 3 * (groups == "AD"))

    table = comparison.build_table().set_index("group")
    assert table.index.tolist() == ["AD", "MCI", "other"]
    assert set(table["reference"]) == {"CN"}
    assert 2 < table.loc["AD", "low"] < 3 < table.loc["AD", "high"] < 4
    assert_allclose(table["p_fwe"], multipletests(table["p"], method="holm")[1])
    assert "The gap of rare is not compared" in notes[0]


def test_compare_gaps_takes_training_group_as_reference():
    assert compare(["a", "b"] * 10, trained=["b"])[0].reference == "b"


def test_compare_gaps_needs_two_groups_with_gaps():
    comparison, notes = compare(["a", "b"] * 10, np.tile([0, np.nan], 10))

    assert comparison is None
    assert notes[0].endswith("they have a.")


def test_compare_gaps_rejects_numeric_variable():
    with pytest.raises(UsageError, match="has 40 values"):
        compare(list(map(str, range(40))))
