"""Short runs of the simulations in benchmarks/within_subject.py."""

import pandas as pd
import pytest
from scipy.stats import binom

from benchmarks.within_subject import NULL_STUDIES
from tests.calibration.test_false_positive_rates import LEVELS, RISK

CASES = [pytest.param(name, 150, marks=pytest.mark.slow) for name in NULL_STUDIES]


@pytest.mark.parametrize(("name", "n_trials"), [("4 runs, random order", 20), *CASES])
def test_p_values_are_valid_when_conditions_do_not_differ(name, n_trials):
    p = pd.DataFrame(NULL_STUDIES[name].collect_p_values(seed, 39) for seed in range(n_trials))

    assert p.notna().all(axis=None)
    for level in LEVELS:
        assert (p <= level).sum().max() <= binom.isf(RISK, n_trials, level)
