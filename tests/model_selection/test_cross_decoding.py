"""The samples, folds and predictions of a cross-decoding."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from benchmarks.saved_models import CrossScenario, make_study, simulate_cross_decoding
from bids_wrapi.analyses.cross_decoding.computation import predict_other_classes
from bids_wrapi.model_selection.cross_decoding import (
    CrossScore,
    assign_class_sets,
    average_cross_scores,
    make_cross_folds,
)
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.stats.intervals import Interval
from bids_wrapi.stats.pvalues import PermutationTest
from tests.analyses.helpers import fit_peer_svm
from tests.model_selection.designs import make_design

SHARED_SECOND_CLASS = [[0, 1], [2, 1]]


def test_assign_class_sets_divides_shared_trait_evenly_within_sites():
    target = np.repeat([0, 1, 2], 8)
    design = make_design(target, range(24), sites=np.arange(24) % 2, n_classes=3)

    train, test = assign_class_sets(design, SHARED_SECOND_CLASS, np.random.default_rng(0))

    assert sorted([*train, *test]) == list(range(24))
    assert np.bincount(target[train]).tolist() == [8, 4]
    assert design.sites[train].mean() == 0.5


def test_assign_class_sets_gives_shared_condition_to_each_set_that_its_subject_is_in():
    design = make_design([0, 1, 2, 0, 1, 1, 2], [0, 0, 0, 1, 1, 2, 2], n_classes=3)

    train, test = assign_class_sets(design, SHARED_SECOND_CLASS, np.random.default_rng(0))

    assert_array_equal(train, [0, 1, 3, 4])
    assert_array_equal(test, [1, 2, 5, 6])


def test_assign_class_sets_divides_shared_class_that_has_runs_of_its_own():
    design = make_design(np.repeat([0, 1, 2], 6), np.zeros(18, int), range(18), n_classes=3)
    design = replace(design, is_within_subject_study=True)

    train, test = assign_class_sets(design, SHARED_SECOND_CLASS, np.random.default_rng(0))

    assert sorted([*train, *test]) == list(range(18))


@pytest.mark.parametrize("null_index", range(3))
def test_average_cross_scores_has_nominal_rate_if_one_null_holds(null_index):
    rng = np.random.default_rng(null_index)
    values = rng.exponential(size=(400, 3, 3, 20))
    values[:, :, np.arange(3) != null_index, 0] += 50
    p_values = [
        average_cross_scores(
            [CrossScore(*map(PermutationTest, tests), Interval()) for tests in study], rng
        ).p
        for study in values
    ]

    assert stats.binomtest(int(np.sum(np.array(p_values) <= 0.05)), 400, 0.05).pvalue > 0.001


@pytest.mark.parametrize("cv", ["loso", "kfold:3", "site"])
def test_make_cross_folds_keeps_test_groups_out_of_training(cv):
    rng = np.random.default_rng(0)
    groups = np.append(np.arange(30) // 2, np.arange(10, 25))
    design = make_design(np.zeros(45), range(45), groups, sites=rng.integers(3, size=45))
    train_rows, test_rows = np.arange(30), np.arange(30, 45)
    own_folds = make_folds(design.take(train_rows), cv, rng)

    folds = make_cross_folds(design, train_rows, own_folds, test_rows, cv == "site")

    assert_array_equal(np.sort(np.concatenate([fold.test for fold in folds])), test_rows)
    for train, test in folds:
        assert len(train) and set(train) <= set(train_rows)
        assert set(groups[train]).isdisjoint(groups[test])
        assert cv != "site" or set(design.sites[train]).isdisjoint(design.sites[test])


@pytest.mark.parametrize("is_within_subject", [True, False])
def test_predict_other_classes_matches_scikit_learn(is_within_subject):
    scenario = CrossScenario(is_within_subject, 2, 2, is_same_pattern=True)
    cross, maps = simulate_cross_decoding(0, scenario, 6, cv="loso", n_permutations=3)
    design = cross.plan.design
    train, test = cross.plan.models

    actual = predict_other_classes(make_study(cross.plan, maps), train, test, ("C", "D"))

    expected = []
    for row in test.rows:
        rows = train.rows[design.subjects[train.rows] != design.subjects[row]]
        expected += [*fit_peer_svm(maps[rows], design.target[rows] == 0)[1](maps[[row]])]
    assert_allclose(actual.predicted.decisions[0], expected, atol=1e-4)


def test_plan_cross_decoding_permutes_each_subject_in_step():
    cross, _ = simulate_cross_decoding(0, CrossScenario(shares_class=True))
    train, test = cross.plan.models
    design = cross.plan.design

    def list_swaps(model):
        return (model.targets != model.targets[0])[:, np.argsort(design.subjects[model.rows])]

    assert 0.4 < list_swaps(train)[1:].mean() < 0.6
    assert_array_equal(list_swaps(train), list_swaps(test))
