"""Short runs of the simulations in benchmarks/saved_models.py."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks import saved_models
from benchmarks.saved_models import CROSS_SCENARIOS, GAP_SCENARIOS
from bids_wrapi.model_selection.metrics import compute_probability_scores
from tests.calibration.test_false_positive_rates import LEVELS, RISK, mark_slow_cases

NULL_CROSS_NAMES = [name for name, item in CROSS_SCENARIOS.items() if not item.is_same_pattern]
NULL_GAP_NAMES = [name for name, item in GAP_SCENARIOS.items() if not item.gap]


def assert_rates_hold(p_values):
    for level in LEVELS:
        assert np.sum(np.array(p_values) <= level) <= binom.isf(RISK, len(p_values), level)


def count_trials(request):
    return 300 if request.node.get_closest_marker("slow") else 40


@pytest.mark.parametrize(
    "name", mark_slow_cases(NULL_CROSS_NAMES, "other subjects, test signal only")
)
def test_cross_decoding_holds_false_positive_rate(name, request):
    scenario = CROSS_SCENARIOS[name]
    seeds = range(count_trials(request))

    assert_rates_hold([saved_models.score_simulated_transfer(s, scenario).p for s in seeds])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CROSS_SCENARIOS if "no signal" in name])
def test_cross_decoding_regions_hold_false_positive_rates(name):
    pairs = [saved_models.compare_simulated_regions(s, CROSS_SCENARIOS[name]) for s in range(200)]

    assert_rates_hold([pair.distance_z.p for pair in pairs])
    assert_rates_hold([pair.difference.p for pair in pairs])


@pytest.mark.parametrize("name", sorted(CROSS_SCENARIOS.keys() - NULL_CROSS_NAMES))
def test_cross_decoding_detects_shared_pattern(name):
    scores = [saved_models.score_simulated_transfer(s, CROSS_SCENARIOS[name]) for s in range(3)]

    assert np.median([score.p for score in scores]) <= 0.05


@pytest.mark.parametrize("name", mark_slow_cases(NULL_GAP_NAMES, "the same, kfold:3"))
def test_gap_difference_holds_false_positive_rate(name, request):
    seeds = range(count_trials(request))
    results = [saved_models.compare_simulated_gaps(seed, GAP_SCENARIOS[name]) for seed in seeds]

    assert_rates_hold([result.p if result else 1 for result in results])


@pytest.mark.parametrize("machine", mark_slow_cases(["gp", "rvm", "mkl"], "gp"))
def test_prediction_intervals_cover_new_subjects(machine):
    coverages = [
        saved_models.check_interval_coverage(seed, machine, 100, "kfold:10", 2.0)
        for seed in range(15)
    ]

    assert 0.93 <= np.mean(coverages) <= 0.97


@pytest.mark.slow
@pytest.mark.parametrize("harmonize", ["none", "mean"])
def test_prediction_intervals_cover_new_site(harmonize):
    coverages = [saved_models.check_site_coverage(seed, 8, 1.5, harmonize) for seed in range(200)]

    for_known_sites, for_new_sites = np.mean(coverages, axis=0)
    assert for_known_sites < 0.85
    assert 0.93 <= for_new_sites <= 0.98


@pytest.mark.slow
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("machine", ["svm", "ridge", "lda"])
def test_probabilities_are_calibrated_for_new_subjects(machine, n_classes):
    parts = [saved_models.predict_new_probabilities(s, machine, 1.0, n_classes) for s in range(40)]
    target, probabilities = (np.concatenate(part, axis=-1) for part in zip(*parts, strict=True))

    scores = compute_probability_scores(target[None], probabilities[None])

    assert scores["calibration_error"].value < 0.05
