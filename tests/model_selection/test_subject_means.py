import numpy as np
from scipy import stats

from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.model_selection.subject_means import (
    average_subjects,
    compute_mean_interval,
    shuffle_permutations,
)
from bids_wrapi.model_selection.validation import describe_run_permutation_limit
from bids_wrapi.stats.pvalues import PermutationTest


def make_run_design(n_runs):
    runs = np.repeat(np.arange(n_runs), 2)
    target = np.tile([0.0, 1.0], n_runs)
    return Design(target, 2, 0 * runs, runs, 0 * runs, is_within_subject_study=True)


def test_run_design_leaves_out_runs_and_permutes_within_each():
    design = make_run_design(4)
    rng = np.random.default_rng(0)
    targets = permute_targets(design, design.sites, 400, rng)

    assert [list(fold.test) for fold in make_folds(design, "run", rng)][1] == [2, 3]
    assert (targets.reshape(-1, 4, 2).sum(axis=2) == 1).all()
    assert len(np.unique(targets, axis=0)) == 2**4
    assert "With 4 runs" in describe_run_permutation_limit(design, targets)[0]
    design = make_run_design(8)
    assert not describe_run_permutation_limit(
        design, permute_targets(design, design.sites, 400, rng)
    )


def test_average_subjects_has_power_although_subjects_share_permutations():
    # With 3 runs, a quarter of the permutations reproduce a perfect score.
    scores = np.tile([1.0, 0.4, 0.3, 0.5], 50)
    means = average_subjects(shuffle_permutations([scores] * 6, np.random.default_rng(0)))

    assert means[0] == 1
    assert PermutationTest(means).p < 0.02


def test_average_subjects_has_nominal_false_positive_rate():
    rng = np.random.default_rng(0)
    scales = np.array([0.2, 1, 1, 5])[:, None, None]
    values = rng.exponential(scales, (4, 100, 4000))
    means = average_subjects(shuffle_permutations(values, rng))
    n_rejected = sum(PermutationTest(column).p <= 0.05 for column in means.T)

    assert stats.binomtest(n_rejected, 4000, 0.05).pvalue > 0.001


def test_compute_mean_interval_matches_scipy():
    scores = np.array([0.6, 0.7, 0.9, 0.55, 1.0])
    expected = stats.ttest_1samp(scores, 0).confidence_interval()

    np.testing.assert_allclose(compute_mean_interval(scores, 0, 0.95), [expected.low, 0.95])
