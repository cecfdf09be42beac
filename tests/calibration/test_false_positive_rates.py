"""Short runs of the simulations in benchmarks/validate.py."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

from benchmarks.consortium import (
    DEVIATING_SITE,
    EQUAL_SITES,
    LINKED,
    collect_difference_p_values,
    collect_linked_p_values,
    detect_deviating_site,
)
from benchmarks.gaussian import INTERVALS, PLANTED_FWHMS, compute_coverage, select_by_evidence
from benchmarks.intervals import DESIGNS, check_interval_coverage
from benchmarks.localization import (
    SIGNAL_ELSEWHERE,
    UNEVEN_NOISE,
    compare_rankings,
    detect_planted_regions,
)
from benchmarks.scenarios import (
    EQUAL_PATTERNS,
    EVERY_ESTIMATOR,
    NO_SIGNAL,
    PLANTED,
    collect_p_values,
    compute_min_corrected_p,
    compute_planted_share,
    get_agreement,
)
from bids_wrapi.analyses.agreement import Verdict
from bids_wrapi.estimators import ESTIMATORS
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.model_selection.scoring import compute_scores
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor
from tests.estimator_helpers import make_estimator

N_TRIALS = 120
LEVELS = (0.05, 0.25)
# Some 900 rates are checked, so valid tests would fail this file for one choice of seeds in 40.
RISK = 3e-5


def mark_slow_cases(names, *quick):
    """Each kind of p-value has a quick case. `pytest -m slow` runs the rest."""
    assert set(quick) <= set(names)
    return [pytest.param(n, marks=[] if n in quick else [pytest.mark.slow]) for n in names]


def find_liberal_p_values(scenario, n_trials=N_TRIALS, collect=collect_p_values):
    """The p-values that are small more often than uniform ones would be, with their rates."""
    p = pd.DataFrame(collect(scenario.run(seed, n_permutations=39)) for seed in range(n_trials))
    assert p.notna().mean().min() > 0.5
    return {
        (name, level): count / n_trials
        for level in LEVELS
        for name, count in (p <= level).sum().items()
        if count > binom.isf(RISK, n_trials, level)
    }


@pytest.mark.parametrize(
    "name", mark_slow_cases(NO_SIGNAL, "target and images differ by site, age")
)
def test_p_values_are_valid_without_signal(name):
    assert find_liberal_p_values(NO_SIGNAL[name]) == {}


@pytest.mark.parametrize(
    "name", mark_slow_cases(EVERY_ESTIMATOR, "ridge, numbers", "lda, three classes")
)
def test_p_values_are_valid_for_every_estimator(name):
    assert find_liberal_p_values(EVERY_ESTIMATOR[name], N_TRIALS // 2) == {}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_p_values_are_valid_when_samples_are_sorted_by_class(name):
    rows, rng, p = np.arange(20), np.random.default_rng(0), []
    design = Design(1.0 * (rows >= 10), 2, rows, rows, 0 * rows)
    for _ in range(30):
        targets, maps = (
            permute_targets(design, design.sites, 19, rng),
            rng.normal(size=(1, 20, 50)),
        )
        pipeline = KernelPipeline(make_estimator(name, 2), maps @ maps.mT, design)
        held_out = pipeline.cross_validate(targets, make_folds(design, "loso", rng), Executor())
        p.append(compute_scores(targets, held_out, ("a", "b"))["auc"].p)
    assert all(np.sum(np.array(p) <= level) <= binom.isf(RISK, 30, level) for level in LEVELS)


@pytest.mark.parametrize("n_dropped", mark_slow_cases([0, 1], 0))
def test_compute_family_wise_p_controls_rate_across_analyses(n_dropped):
    p = np.array([compute_min_corrected_p(n_dropped, seed) for seed in range(N_TRIALS)])
    assert all(np.sum(p <= level) <= binom.isf(RISK, N_TRIALS, level) for level in LEVELS)


@pytest.mark.parametrize(
    ("name", "ignored", "n_trials"),
    [
        pytest.param("twins, diagnosis", {"family": None}, N_TRIALS, marks=pytest.mark.slow),
        ("target and images differ by site, age", {"site": None, "compare": "site"}, N_TRIALS // 6),
    ],
)
def test_find_liberal_p_values_detects_ignored_design(name, ignored, n_trials):
    scenario = NO_SIGNAL[name]
    assert find_liberal_p_values(replace(scenario, options=scenario.options | ignored), n_trials)


@pytest.mark.parametrize("name", mark_slow_cases(EQUAL_PATTERNS, "unequal size"))
def test_p_different_is_valid_for_equal_patterns(name):
    assert [
        key for key in find_liberal_p_values(EQUAL_PATTERNS[name]) if key[0] == "p_different"
    ] == []


@pytest.mark.parametrize(
    "name",
    mark_slow_cases(
        [
            "curved confound, numbers",
            "curved confound, classes",
            "site and confounds, harmonize mean, classes",
            "site and confounds, harmonize combat, numbers",
            "site, harmonize combat, cv site, reference, numbers",
            "site, harmonize combat, cv site, reference, classes",
            "motion differs between conditions",
        ],
        "curved confound, numbers",
    ),
)
def test_p_values_are_valid_and_powerful_with_confounds_and_sites(name):
    assert find_liberal_p_values(LINKED[name], N_TRIALS // 2, collect_linked_p_values) == {}
    with_effect = replace(LINKED[name], effect=0.05)
    assert sum(with_effect.run(seed).is_above_chance for seed in range(8)) >= 5


def test_find_liberal_p_values_detects_underfitted_confound(monkeypatch):
    monkeypatch.setattr("bids_wrapi.confounds.basis.GROUPS_PER_COLUMN", 10**6)
    assert find_liberal_p_values(LINKED["curved confound, numbers"], 20, collect_linked_p_values)


@pytest.mark.slow
def test_p_different_is_valid_for_scanner_gain_only_with_combat():
    scenario = EQUAL_SITES["gain of 1.3, combat, numbers"]
    assert find_liberal_p_values(scenario, N_TRIALS // 2, collect_difference_p_values) == {}
    doubled = replace(scenario, gains={"B": 2.0}, effect=0.3)
    for harmonize, rate in (("combat", 0), ("none", 1)):
        p = [
            get_agreement(doubled.run(seed, harmonize=harmonize)).p_different for seed in range(10)
        ]
        assert np.mean(np.array(p) <= 0.05) == pytest.approx(rate, abs=0.3)


def test_differences_identify_one_deviating_site():
    findings = pd.DataFrame(
        detect_deviating_site(DEVIATING_SITE["numbers"], seed) for seed in range(10)
    )
    rates = findings.mean()
    assert min(rates["at all"], rates["that site"]) >= 0.9
    assert rates["share of its regions"] > 0.5
    assert max(rates["any pair of equal sites"], rates["any other region"]) <= 0.2


def test_z_rank_beats_weight_rank_in_uneven_noise():
    shares = pd.DataFrame(compare_rankings(UNEVEN_NOISE["weak, age"], seed) for seed in range(15))
    assert shares["by z_rank"].mean() > shares["by rank"].mean() + 0.1


@pytest.mark.parametrize(
    "name",
    mark_slow_cases(["two sites, diagnosis", "conditions", "confounds, numbers"], "conditions"),
)
def test_regional_and_voxel_tests_control_family_wise_rate(name):
    findings = pd.DataFrame(
        detect_planted_regions(SIGNAL_ELSEWHERE[name], seed) for seed in range(30)
    )
    assert findings.pop("planted regions found").mean() > 0.3
    assert findings.sum().max() <= binom.isf(10 * RISK, 30, 0.05)


@pytest.mark.parametrize(
    "name", mark_slow_cases(PLANTED, "equal sites, age", "different sites, diagnosis")
)
def test_analysis_recovers_planted_signal_and_verdict(name):
    scenario = PLANTED[name]
    analyses = [scenario.run(seed) for seed in range(10)]
    verdicts = [get_agreement(analysis).pairs[0].verdict for analysis in analyses]

    assert all(
        model.is_above_chance for analysis in analyses for model in (analysis, *analysis.subgroups)
    )
    assert verdicts.count(Verdict.SIMILAR if name.startswith("equal") else Verdict.DIFFERENT) >= 8
    if name.startswith("equal"):
        for column in ("z", "nw"):
            assert (
                np.mean(
                    [compute_planted_share(analysis, scenario, column) for analysis in analyses]
                )
                > 0.9
            )


@pytest.mark.parametrize("name", mark_slow_cases(INTERVALS, "one map a subject"))
def test_predictive_intervals_cover_93_to_97_percent(name):
    assert (
        0.93
        <= np.mean([compute_coverage(INTERVALS[name], seed)["covered"] for seed in range(40)])
        <= 0.97
    )


@pytest.mark.parametrize("name", mark_slow_cases(PLANTED_FWHMS, "numbers, sigma 1"))
def test_evidence_selects_planted_feature_and_smoothing(name):
    picks = pd.DataFrame(select_by_evidence(PLANTED_FWHMS[name], seed) for seed in range(10))
    assert (picks.mean() >= 0.8).all()


@pytest.mark.parametrize(
    "name",
    mark_slow_cases([name for name in DESIGNS if "kfold" in name], "AUC, 100 subjects, kfold:5"),
)
def test_primary_interval_covers_score_on_new_subjects(name):
    is_covered = pd.DataFrame(
        [check_interval_coverage(DESIGNS[name], seed) for seed in range(N_TRIALS)]
    )
    assert (~is_covered).sum().max() <= binom.isf(RISK, N_TRIALS, 0.05)
