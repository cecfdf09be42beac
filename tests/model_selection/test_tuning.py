import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from sklearn.svm import SVC

from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.random_streams import RandomStream
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.model_selection.tuning import Candidate, GridSearch
from tests.estimator_helpers import fit_estimator, make_estimator, make_fold, simulate_features


def test_grid_search_selects_c_per_permutation_like_scikit_learn():
    x, _ = simulate_features(40, 0, 100, 1.0, seed=0)
    rng, rows, values = np.random.default_rng(0), np.arange(40), (0.3, 3, 300)
    labels = np.array([rng.permutation(np.tile([1.0, -1], 20)) for _ in range(12)])
    candidates = [Candidate(make_estimator("svm", 2, svm_c=c), np.array([0]), {}) for c in values]

    data = make_fold(x, labels)
    fit = GridSearch(candidates, False, True).fit(data.training, data.targets)

    def count_ordered_pairs(y, c, train, test):
        z = (x - x[train].mean(axis=0)) / np.sqrt(x[train].var(axis=0).sum())
        decisions = (
            SVC(C=c, kernel="linear", class_weight="balanced", tol=1e-8)
            .fit(z[train], y[train])
            .decision_function(z[test])
        )
        n_pairs = np.sum(y[test] > 0) * np.sum(y[test] < 0)
        return n_pairs and round(2 * n_pairs * roc_auc_score(y[test], decisions))

    folds = make_folds(
        Design(0.0 * rows, 0, rows, rows, 0 * rows),
        "kfold:5",
        RandomStream.INNER_FOLDS.make_generator(0),
    )
    expected = [
        np.argmax([sum(count_ordered_pairs(y, c, *fold) for fold in folds) for c in values])
        for y in labels
    ]
    assert_array_equal(fit.choice[:, 0], expected)
    assert len(set(expected)) == 3
    for y, choice, dual in zip(labels, expected, fit.dual, strict=True):
        assert_allclose(
            dual, fit_estimator("svm", 2, make_fold(x, y), svm_c=values[choice]).dual[0]
        )


def test_grid_search_selects_informative_kernel_per_fit():
    xs = [simulate_features(60, 0, 10, 0, seed)[0] for seed in range(3)]
    rng, informative = np.random.default_rng(0), [2, 0, 1, 0]
    targets = [xs[k] @ rng.normal(size=10) + 0.3 * rng.normal(size=60) for k in informative]
    candidates = [Candidate(make_estimator("gp", 0), np.array([k]), {}) for k in range(3)]
    data = make_fold(xs, targets, [x[:3] / 2 for x in xs])
    for uses_evidence in (True, False):
        fit = GridSearch(candidates, uses_evidence, False).fit(data.training, data.targets)
        for index, k in enumerate(informative):
            single = make_fold(xs[k], targets[index], xs[k][:3] / 2)
            expected = fit_estimator("gp", 0, single).predict_std(single.test)[0]
            assert_allclose(fit.predict_std(data.test)[index], expected)
        assert_array_equal(fit.choice[:, 0], informative)
        assert_array_equal(fit.dual[:, 0].any(axis=2), np.eye(3)[informative])
