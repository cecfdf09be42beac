from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy.stats import chisquare

from bids_wrapi.model_selection.permutations import permute_targets
from tests.model_selection.designs import make_design


def enumerate_permutations(design, strata=None, n=3000):
    strata = design.sites if strata is None else np.array(strata)
    targets = permute_targets(design, strata, n, np.random.default_rng(0))
    assert_array_equal(targets[0], design.target)
    counts = Counter(map(tuple, targets[1:].round(9)))
    assert len(counts) == 1 or chisquare(list(counts.values())).pvalue > 1e-4
    return set(counts)


def test_permute_targets_keeps_samples_of_a_subject_together():
    design = make_design([0.1, 0.1, 0.1, 2, 3, 3], [0, 0, 0, 1, 2, 2])
    outcomes = enumerate_permutations(design)
    assert len(outcomes) == 6
    assert all(a == b == c and e == f for a, b, c, _, e, f in outcomes)


def test_permute_targets_stays_within_sites():
    outcomes = enumerate_permutations(make_design([1, 2, 3, 4], range(4), sites=[0, 0, 1, 1]))
    assert outcomes == {(1, 2, 3, 4), (2, 1, 3, 4), (1, 2, 4, 3), (2, 1, 4, 3)}


def test_permute_targets_exchanges_families_of_equal_structure():
    outcomes = enumerate_permutations(
        make_design([1, 2, 3, 4, 5], range(5), groups=[0, 0, 1, 1, 2])
    )
    assert len(outcomes) == 8
    assert all({a, b} in ({1, 2}, {3, 4}) and e == 5 for a, b, _, _, e in outcomes)


def test_permute_targets_permutes_conditions_within_subjects():
    outcomes = enumerate_permutations(make_design([0, 0, 1, 0, 1], [0, 0, 0, 1, 1], n_classes=2))
    assert outcomes == {(0, 0, 1, 0, 1), (1, 1, 0, 0, 1), (0, 0, 1, 1, 0), (1, 1, 0, 1, 0)}


def test_permute_targets_handles_subjects_with_one_condition():
    outcomes = enumerate_permutations(make_design([0, 1, 0, 1, 1], [0, 0, 1, 2, 3], n_classes=2))
    assert len(outcomes) == 2 * 3
    assert all(a != b for a, b, *_ in outcomes)


@pytest.mark.parametrize(
    ("subjects", "strata"),
    [([0, 0, 1, 1], [0] * 4), ([0] * 4, [0, 0, 1, 1])],
    ids=["twins", "two subgroups"],
)
def test_permute_targets_permutes_cells_of_a_group_identically(subjects, strata):
    design = make_design([0, 1, 0, 1], subjects, groups=[0] * 4, n_classes=2)
    assert enumerate_permutations(design, strata) == {(0, 1, 0, 1), (1, 0, 1, 0)}


def test_permute_targets_preserves_changes_over_sessions():
    assert enumerate_permutations(make_design([60, 62, 79, 83], [0, 0, 1, 1])) == {
        (60, 62, 79, 83),
        (80, 82, 59, 63),
    }


def test_permute_targets_permutes_continuous_condition_within_subjects():
    outcomes = enumerate_permutations(make_design([44, 47, 44, 48], [0, 0, 1, 1]))
    assert outcomes == {(44, 47, 44, 48), (47, 44, 44, 48), (44, 47, 48, 44), (47, 44, 48, 44)}


def test_permute_targets_uses_one_donor_across_subgroups():
    design = make_design([1, 10, 2, 20, 3], [0, 0, 1, 1, 2])
    assert enumerate_permutations(design, [0, 1, 0, 1, 0]) == {(1, 10, 2, 20, 3), (2, 20, 1, 10, 3)}


def test_permute_targets_extends_sequence_for_more_permutations():
    design = make_design(range(8), range(8), sites=[0] * 4 + [1] * 4)
    short, long = (
        permute_targets(design, design.sites, n, np.random.default_rng(0)) for n in (5, 50)
    )
    assert_array_equal(short, long[:6])
