import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.svm import SVC

from tests.estimator_helpers import fit_estimator, make_fold, make_test_kernels, simulate_features

KERNELS = {"white": (2000, 0), "ill-conditioned": (500, 1.5), "rank three": (3, 0)}


def fit_svm(data, c=1.0):
    return fit_estimator("svm", 2, data, svm_c=c)


def simulate_labels(x, n_positive, seed):
    """Return a label vector that depends on the data, and its permutations."""
    rng = np.random.default_rng(seed)
    order = np.argsort(np.argsort(-(x[:, 0] + x[:, 0].std() * rng.normal(size=len(x)))))
    labels = np.where(order < n_positive, 1.0, -1.0)
    return np.array([labels, *(rng.permutation(labels) for _ in range(4))])


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n_positive", [30, 12, 3])
@pytest.mark.parametrize("c", [0.01, 1, 100])
def test_svm_matches_scikit_learn(kernel, n_positive, c):
    x, new = simulate_features(60, 20, *KERNELS[kernel], seed=0)
    labels = simulate_labels(x, n_positive, seed=1)
    fit = fit_svm(make_fold(x, labels), c)

    assert fit.converged.all()
    outputs = fit.predict(make_test_kernels(x, new))[:, 0]
    for y, dual, bias, decisions in zip(
        labels, fit.dual[:, 0, 0], fit.bias[:, 0], outputs, strict=True
    ):
        reference = SVC(C=c, kernel="precomputed", class_weight="balanced", tol=1e-8)
        reference.fit(x @ x.T, y)
        expected, weights = (
            reference.decision_function(new @ x.T),
            reference.dual_coef_[0] @ x[reference.support_],
        )
        if np.allclose(np.abs(dual), c * reference.class_weight_[(y > 0) * 1]):
            # With every row at its bound an interval of biases is optimal. SMO takes its midpoint
            # and libsvm, by a rounding error, an endpoint: both must then have the same loss.
            losses = [
                np.abs(dual) @ np.maximum(1 - y * (x @ weights + b), 0)
                for b in (bias, *reference.intercept_)
            ]
            assert losses[0] == pytest.approx(losses[1], rel=1e-6)
            expected += bias - reference.intercept_
        assert_allclose(decisions, expected, atol=1e-3 * np.ptp(expected))
        assert_allclose(dual @ x, weights, atol=1e-3 * np.ptp(weights))


@pytest.mark.parametrize("kernel", KERNELS)
def test_svm_matches_general_optimizer_on_dual(kernel):
    x, _ = simulate_features(20, 0, *KERNELS[kernel], seed=2)
    y = simulate_labels(x, 6, seed=3)[0]
    hessian = np.outer(y, y) * (x @ x.T)
    alpha = minimize(
        lambda a: a @ hessian @ a / 2 - a.sum(),
        np.zeros(20),
        jac=lambda a: hessian @ a - 1,
        bounds=[(0, 10 / np.sum(y == label)) for label in y],
        constraints={"type": "eq", "fun": lambda a: a @ y},
        method="SLSQP",
        options={"ftol": 1e-14, "maxiter": 1000},
    ).x
    expected = (alpha * y) @ x

    assert_allclose(
        fit_svm(make_fold(x, y)).dual[0, 0, 0] @ x, expected, atol=1e-3 * np.ptp(expected)
    )


def test_svm_fit_is_independent_of_batch():
    x, _ = simulate_features(40, 0, 200, 0.5, seed=0)
    labels = simulate_labels(x, 15, seed=0)
    assert_array_equal(
        fit_svm(make_fold(x, labels)).dual[3], fit_svm(make_fold(x, labels[3])).dual[0]
    )


def test_svm_predicts_only_training_class():
    x, new = simulate_features(10, 3, 50, 0, seed=0)
    fit = fit_svm(make_fold(x, [np.ones(10), -np.ones(10)]))
    assert_array_equal(fit.predict(make_test_kernels(x, new))[:, 0], [[1] * 3, [-1] * 3])


def test_svm_converges_on_identical_maps_with_opposite_labels():
    x, _ = simulate_features(10, 0, 50, 0, seed=0)
    fit = fit_svm(make_fold(np.vstack([x, x]), np.repeat([1, -1], 10)))
    assert fit.converged.all()
    assert_allclose(fit.dual[0, 0, 0] @ np.vstack([x, x]), 0, atol=1e-5)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("c", [0.01, 1, 100])
def test_svm_warm_start_matches_cold_start(kernel, c):
    x, _ = simulate_features(210, 0, *KERNELS[kernel], seed=4)
    labels = np.vstack([simulate_labels(x, n_positive, seed=5) for n_positive in range(0, 106, 15)])
    batch = fit_svm(make_fold(x, labels), c)
    assert batch.converged.all()
    assert_allclose(batch.dual.sum(axis=-1), 0, atol=1e-10 * c)
    for row in range(0, len(labels), 3):
        single = fit_svm(make_fold(x, labels[row]), c)
        weights = single.dual[0, 0, 0] @ x
        assert_allclose(batch.dual[row, 0, 0] @ x, weights, atol=1e-5 * np.ptp(weights))
        assert batch.bias[row] == pytest.approx(single.bias[0], abs=1e-5)
