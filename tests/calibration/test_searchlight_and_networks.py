"""Short runs of the simulations in benchmarks/searchlight.py and benchmarks/connectivity.py."""

from dataclasses import replace

import pandas as pd
import pytest
from scipy.stats import binom

from benchmarks.connectivity import collect_null_p_values
from benchmarks.searchlight import NULL_NAMES, NULL_SCENARIOS, collect_searchlight_p_values
from tests.calibration.test_false_positive_rates import LEVELS, N_TRIALS, RISK

SLOW = pytest.mark.slow


def list_liberal_tests(trials):
    p = pd.DataFrame(trials)
    assert p.notna().all(axis=None)
    limits = {level: binom.isf(RISK, len(p), level) for level in LEVELS}
    return [name for name in p if any((p[name] <= k).sum() > limits[k] for k in limits)]


@pytest.mark.parametrize(
    ("name", "n_trials"),
    [("twins, diagnosis", 20), *(pytest.param(n, N_TRIALS, marks=SLOW) for n in NULL_NAMES)],
)
def test_searchlight_p_values_are_valid_without_signal(name, n_trials):
    trials = [collect_searchlight_p_values(NULL_SCENARIOS[name], s) for s in range(n_trials)]
    assert list_liberal_tests(trials) == []


def test_list_liberal_tests_detects_ignored_confounds():
    scenario = NULL_SCENARIOS["curved confound, numbers"]
    unadjusted = replace(scenario, options=scenario.options | {"confounds": ()})
    trials = [collect_searchlight_p_values(unadjusted, seed) for seed in range(6)]
    assert "any sphere" in list_liberal_tests(trials)


@pytest.mark.parametrize(("n_classes", "n_trials"), [(2, 20), pytest.param(0, 400, marks=SLOW)])
def test_tangent_and_network_p_values_are_valid_without_signal(n_classes, n_trials):
    trials = [collect_null_p_values(seed, n_classes) for seed in range(n_trials)]
    assert list_liberal_tests(trials) == []
