import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bids_wrapi.model_selection.splitters import make_folds
from tests.model_selection.designs import make_design


@given(
    st.lists(st.tuples(st.integers(0, 11), st.integers(0, 2)), min_size=2, max_size=40),
    st.sampled_from(["loso", "kfold:2", "kfold:5", "site"]),
)
def test_make_folds_tests_every_sample_once_and_keeps_families_together(samples, cv):
    subjects, sites = np.array(samples).T
    design = make_design(np.zeros(len(samples)), subjects, subjects // 2, sites)
    folds = make_folds(design, cv, np.random.default_rng(0))
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(len(samples)))
    assert not any(set(design.groups[fold.train]) & set(design.groups[fold.test]) for fold in folds)


def test_make_folds_stratifies_kfold_by_site():
    design = make_design(np.zeros(30), range(30), sites=[0] * 20 + [1] * 10)
    folds = make_folds(design, "kfold:5", np.random.default_rng(0))
    assert [np.bincount(design.sites[fold.test]).tolist() for fold in folds] == [[4, 2]] * 5
