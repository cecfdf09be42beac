from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import balanced_accuracy_score, roc_auc_score
from sklearn.svm import SVC

from bids_wrapi.estimators.base import Task
from bids_wrapi.estimators.svm import SupportVectorMachine
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.model_selection.tuning import Candidate, GridSearch
from bids_wrapi.runtime.executor import Executor
from tests.estimator_helpers import ESTIMATOR_CASES, make_estimator


def cross_validate_features(estimator, features, target, n_classes, subjects=None, n_cores=1):
    subjects = np.arange(target.shape[-1]) if subjects is None else subjects
    targets = np.atleast_2d(target).astype(float)
    design = Design(targets[0], n_classes, subjects, subjects, np.zeros_like(subjects))
    pipeline = KernelPipeline(estimator, np.stack([x @ x.T for x in features]), design)
    folds = make_folds(design, "loso", np.random.default_rng(0))
    return pipeline.cross_validate(targets, folds, Executor(n_cores), "")


def test_cross_validate_matches_scikit_learn_on_two_features():
    rng = np.random.default_rng(0)
    target, subjects = np.tile([0, 1], 10), np.arange(10).repeat(2)
    features = [5 + rng.normal(size=(20, 30)), 1e3 * (rng.normal(size=(20, 8)) + target[:, None])]
    expected = np.empty(20)
    for subject in range(10):
        train = subjects != subject
        centered = [x - x[train].mean(axis=0) for x in features]
        x = np.hstack([x / np.sqrt(2 * (x[train] ** 2).sum(axis=1).mean()) for x in centered])
        reference = SVC(kernel="linear", class_weight="balanced", tol=1e-8).fit(
            x[train], target[train] == 0
        )
        expected[~train] = reference.decision_function(x[~train])

    result = cross_validate_features(make_estimator("svm", 2), features, target, 2, subjects)

    assert_allclose(result.outputs[0, 0], expected, atol=1e-4)
    assert_array_equal(result.predictions[0], expected <= 0)


@pytest.mark.parametrize(("estimator", "n_classes"), ESTIMATOR_CASES)
@pytest.mark.parametrize("n_first_class", [6, 5, 3])
@pytest.mark.parametrize("tuned", [False, True])
def test_cross_validate_never_leaks_held_out_target(estimator, n_classes, n_first_class, tuned):
    rng = np.random.default_rng(0)
    subjects = np.arange(12).repeat(2)
    target = rng.normal(size=12)[subjects]
    if n_classes:
        target = np.where(subjects < n_first_class, 0.0, 1 + subjects % (n_classes - 1))
    features = [
        rng.normal(size=(12, 100))[subjects] + rng.normal(size=(24, 100)) + 0.5 * target[:, None]
        for _ in range(2)
    ]
    if tuned:
        candidates = [Candidate(estimator, np.array([k]), {}) for k in range(2)]
        estimator = GridSearch(candidates, estimator.is_tuned_by_evidence, n_classes > 0)

    before = cross_validate_features(estimator, features, target, n_classes, subjects)
    for subject in (0, 11):
        is_subject = subjects == subject
        changed = np.where(
            is_subject, (target + 1) % n_classes if n_classes else target + 50, target
        )
        after = cross_validate_features(estimator, features, changed, n_classes, subjects)
        for name in ("outputs", "predictions", "variances", "probabilities", "choices"):
            if getattr(before, name) is not None:
                assert_array_equal(
                    getattr(after, name)[..., is_subject], getattr(before, name)[..., is_subject]
                )
        assert not np.allclose(after.outputs[..., ~is_subject], before.outputs[..., ~is_subject])


@pytest.mark.parametrize(
    ("estimator", "n_classes"), [case for case in ESTIMATOR_CASES if case.values[1]]
)
def test_cross_validate_never_predicts_class_absent_from_training(estimator, n_classes):
    target = np.r_[n_classes - 1, np.arange(9) % (n_classes - 1)]
    result = cross_validate_features(
        estimator, [np.random.default_rng(0).normal(size=(10, 30))], target, n_classes
    )
    assert result.predictions[0, 0] != n_classes - 1
    assert result.converged.all()


@pytest.mark.parametrize(("estimator", "n_classes"), ESTIMATOR_CASES)
def test_cross_validate_is_invariant_to_units_offset_and_core_count(estimator, n_classes):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(16, 100))
    target = np.arange(16) % n_classes if n_classes else x[:, :20].sum(axis=1)
    targets = np.array([target, *(rng.permutation(target) for _ in range(5))])
    untransformed = cross_validate_features(estimator, [x], targets, n_classes)
    assert_allclose(
        cross_validate_features(estimator, [1e-6 * (x + 3)], targets, n_classes, n_cores=2).outputs,
        untransformed.outputs,
        atol=1e-4,
    )


@pytest.mark.parametrize(
    ("n_features", "effect", "n_maps"), [(3000, 0.2, 1), (3000, 0.2, 2), (5, 1.5, 1)]
)
@pytest.mark.parametrize("name", ["svm", "gp", "ridge", "lda", "mkl"])
def test_cross_validate_balances_unequal_classes(name, n_features, effect, n_maps):
    rng = np.random.default_rng(0)
    subjects = np.arange(60).repeat(n_maps)
    target = (subjects >= 12) * 1.0
    x = rng.normal(size=(60, n_features))[subjects] + effect * target[:, None]
    x += 0.3 * rng.normal(size=x.shape)

    result = cross_validate_features(make_estimator(name, 2), [x], target, 2, subjects)

    assert balanced_accuracy_score(target, result.predictions[0]) > 0.85
    if name == "svm" and n_features > 60:  # a threshold of 0 predicts the larger class
        assert balanced_accuracy_score(target, result.outputs[0, 0] <= 0) < 0.6


def test_cross_validate_ignores_threshold_for_balanced_classes():
    class ShiftedThreshold(SupportVectorMachine):
        def fit(self, training, targets):
            fitted = super().fit(training, targets)
            return replace(fitted, threshold=fitted.threshold + 100)

    x = np.random.default_rng(0).normal(size=(20, 50))
    result = cross_validate_features(
        ShiftedThreshold(Task.CLASSIFICATION), [x], np.arange(20) % 2, 2
    )
    assert_array_equal(result.predictions[0], result.outputs[0, 0] <= 0)
    assert 0 < result.predictions.mean() < 1


@pytest.mark.parametrize("name", ["gp", "rvm", "ridge", "lda", "mkl"])
def test_cross_validate_auc_is_unbiased_by_fold_class_proportions(name):
    rng, target = np.random.default_rng(0), 1.0 * (np.arange(21) >= 6)
    decisions = [
        cross_validate_features(
            make_estimator(name, 2), [rng.normal(size=(21, 10))], target, 2
        ).outputs[0, 0]
        for _ in range(20)
    ]
    assert np.mean([roc_auc_score(target == 0, outputs) for outputs in decisions]) > 0.35
