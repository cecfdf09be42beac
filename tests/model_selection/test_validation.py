import numpy as np
import pytest

from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.model_selection.validation import find_design_error, find_resampling_error
from tests.model_selection.designs import make_design


@pytest.mark.parametrize(
    ("target", "groups", "expected"),
    [
        ([0, 0, 0, 1, 1, 1], range(6), None),
        ([0, 0, 0, 1, 1], range(5), "too few subjects (5, where 6 are needed)"),
        ([0, 0, 0, 1, 1, 1], [0, 0, 1, 2, 3, 4], "too few families (5, where 6 are needed)"),
        ([0, 0, 0, 0, 1, 1], range(6), "too few subjects in class b (2, where 3 are needed)"),
    ],
)
def test_find_design_error_counts_groups(target, groups, expected):
    design = make_design(target, range(len(target)), groups, n_classes=2)
    error = find_design_error(design, ("a", "b"))
    assert (error and error[0]) == expected


@pytest.mark.parametrize(
    ("sites", "cv", "expected"),
    [
        ([0, 0, 0, 0, 0, 0, 1, 1], "site", "too few training samples (2, where 3 are needed)"),
        ([0, 0, 0, 0, 1, 1, 1, 1], "site", "too few target values to train on (1, where 2"),
        ([0, 0, 0, 0, 1, 1, 1, 1], "loso", "cannot be permuted: it is constant within sites"),
        ([0, 1, 0, 1, 0, 1, 0, 1], "site", None),
    ],
)
def test_find_resampling_error_checks_folds_and_permutations(sites, cv, expected):
    rng = np.random.default_rng(0)
    design = make_design([0] * 4 + [1] * 4, range(8), sites=sites, n_classes=2)
    targets = permute_targets(design, design.sites, 30, rng)
    error = find_resampling_error(design, cv, make_folds(design, cv, rng), targets)
    assert error is None if expected is None else expected in error[0]
