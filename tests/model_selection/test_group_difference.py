"""The adjusted difference between two groups."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.formula.api import ols

from bids_wrapi.confounds.basis import Confound
from bids_wrapi.model_selection.group_difference import estimate_group_difference
from tests.model_selection.designs import make_design


def estimate(response, design, extra=None):
    extra = np.zeros((len(response), 1)) if extra is None else extra
    return estimate_group_difference(response, design, extra, 99, np.random.default_rng(0))


def test_estimate_group_difference_matches_statsmodels():
    rng = np.random.default_rng(0)
    rows = np.arange(60)
    table = pd.DataFrame({"first": rng.random(60) < 0.3, "site": rows % 3, "sex": rows % 2})
    table["extra"] = rng.normal(size=60)
    table["y"] = (1 + table["first"]) * rng.normal(size=60) + 3 * table["first"] + table["site"]
    design = make_design(~table["first"], rows, sites=table["site"], n_classes=2)
    design = replace(design, confounds=(Confound("sex", 1.0 * rows % 2, ("F", "M")),))

    actual = estimate(table["y"].to_numpy(), design, table[["extra"]].to_numpy())

    expected = ols("y ~ first + C(site) + sex + extra", table).fit(cov_type="HC2")
    assert actual.value == pytest.approx(expected.params["first[T.True]"])
    assert actual.test.value == pytest.approx(expected.tvalues["first[T.True]"])
    # d's standard deviation is not adjusted for the extra covariate.
    assert actual.effect_size == pytest.approx(actual.value / np.sqrt(expected.scale), rel=0.03)
    assert actual.interval.low < expected.conf_int().loc["first[T.True]", 0] < actual.value
    assert actual.p == 0.01


def test_estimate_group_difference_counts_repeated_samples_once():
    rng = np.random.default_rng(1)
    response, subjects = rng.normal(size=40), np.arange(40)
    once = estimate(response, make_design(subjects % 2, subjects, n_classes=2))

    repeated = subjects.repeat(4)
    four_times = estimate(response[repeated], make_design(repeated % 2, repeated, n_classes=2))

    assert four_times.value == pytest.approx(once.value)
    # Only the degrees of freedom differ, by 1.
    assert four_times.interval == pytest.approx(once.interval, abs=0.001)


def test_estimate_group_difference_pairs_samples_within_subjects():
    rng = np.random.default_rng(2)
    subjects, is_second = np.arange(40) // 2, np.arange(40) % 2
    response = 10 * rng.normal(size=20)[subjects] + 0.1 * rng.normal(size=40) - is_second

    actual = estimate(response, make_design(is_second, subjects, n_classes=2))

    assert 0.85 < actual.interval.low < actual.interval.high < 1.15
    assert actual.effect_size < 0.2
    paired = stats.ttest_rel(response[::2], response[1::2]).confidence_interval()
    assert np.ptp(actual.interval) == pytest.approx(np.ptp(paired) * np.sqrt(20 / 19))


def test_estimate_group_difference_reports_larger_p_of_hc3_for_small_noisy_group():
    rng = np.random.default_rng(3)
    is_first = np.arange(46) < 6
    noise = rng.normal(size=46) * (1 + 2 * is_first)
    table = pd.DataFrame({"first": is_first, "y": noise + 5 * is_first})

    actual = estimate(table["y"].to_numpy(), make_design(~is_first, range(46), n_classes=2))

    expected = ols("y ~ first", table).fit(cov_type="HC3").tvalues["first[T.True]"]
    weights = (is_first - is_first.mean()) ** 2
    dof = weights.sum() ** 2 / (weights @ weights) - 1
    assert actual.p == pytest.approx(max(actual.test.p, 2 * stats.t.sf(expected, dof)))
    assert actual.interval.high == pytest.approx(
        actual.value * (1 + stats.t.isf(0.025, dof) / expected)
    )


def test_estimate_group_difference_returns_none_if_site_determines_class():
    rows = np.arange(20)
    design = make_design(rows % 2, rows, sites=rows % 2, n_classes=2)

    assert estimate(np.cos(rows), design) is None
