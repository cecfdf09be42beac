import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.errors import UsageError
from bids_wrapi.estimators import select_estimator
from bids_wrapi.estimators.base import Task
from tests.estimator_helpers import ESTIMATOR_CASES, make_fold, make_test_kernels, simulate_features


@pytest.mark.parametrize(
    ("name", "problem"), [("forest", "is not an estimator"), ("svm", "cannot predict numbers")]
)
def test_select_estimator_lists_choices_for_task(name, problem):
    with pytest.raises(UsageError, match=f"{name} {problem}.*\nChoose from rvm, gp, ridge, mkl."):
        select_estimator(name, Task.REGRESSION, "age")


@pytest.mark.parametrize(("estimator", "n_classes"), ESTIMATOR_CASES)
def test_pickled_batch_predicts_samples_independently(estimator, n_classes):
    rng, groups = np.random.default_rng(0), np.arange(10).repeat(2)
    xs, new_xs = zip(*(simulate_features(20, 4, 8, 0, seed) for seed in range(2)), strict=True)
    # The second fit repeats its target within groups, and so takes another path than the others.
    targets = rng.normal(size=(3, 3 if n_classes == 3 else 1, 20))
    targets[1] = targets[1][:, groups]
    data = make_fold(list(xs), np.sign(targets) if n_classes else targets, list(new_xs), groups)
    batch = pickle.loads(pickle.dumps(estimator.fit(data.training, data.targets)))
    last_sample = make_test_kernels(list(xs), [new[-1:] for new in new_xs])

    for index in range(3):
        single = estimator.fit(data.training, data.targets[[index]])
        for method in ("predict", "predict_std", "predict_proba"):
            expected = getattr(single, method)(last_sample)
            actual = getattr(batch, method)(data.test)
            assert (actual is None) == (expected is None)
            if expected is not None:
                assert_allclose(actual[[index], :, -1:], expected, atol=1e-6)
