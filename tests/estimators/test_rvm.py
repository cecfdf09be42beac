from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import multivariate_normal

from bids_wrapi.solvers.rvm_regression import NOISE_FLOOR
from tests.estimator_helpers import (
    fit_estimator,
    make_fold,
    make_test_kernels,
    simulate_features,
)

fit_rvm = partial(fit_estimator, "rvm", 0)

KERNELS = {
    "white": (2000, 0),
    "brain-like": (2000, 0.5),
    "ill-conditioned": (500, 1.5),
    "rank three": (3, 0),
}


def simulate_problem(kernel, seed, n_train=40, n_test=200):
    x, new = simulate_features(n_train, n_test, *KERNELS[kernel], seed=seed)
    rng = np.random.default_rng([seed, 1])
    signal = np.vstack([x, new]) @ rng.normal(size=x.shape[1])
    y = 70 + 8 * signal / signal.std() + 4 * rng.normal(size=len(signal))
    return x, y[:n_train], new, y[n_train:]


def compute_dense_log_evidence(kernel, y, variances, noise):
    """The density of the target's contrasts, which is what a flat prior on the bias leaves."""
    contrasts = null_space(np.ones((1, len(y))))
    covariance = noise * np.eye(len(y)) + (kernel * variances) @ kernel.T
    return multivariate_normal.logpdf(y @ contrasts, cov=contrasts.T @ covariance @ contrasts)


def infer_hyperparameters(kernel, y, fit):
    """The posterior mean is variance * basis' residual / noise, which gives each prior variance."""
    dual, noise = fit.dual[0, 0, 0], fit.noise_variance.item()
    return dual * noise / (kernel @ (y - y.mean() - kernel @ dual)), noise


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("permuted", [False, True])
def test_rvm_ends_at_evidence_maximum(kernel, permuted):
    x, y, *_ = simulate_problem(kernel, seed=0, n_train=25)
    y = np.random.default_rng(0).permutation(y) if permuted else y
    k, fit = x @ x.T, fit_rvm(make_fold(x, y))
    variances, noise = infer_hyperparameters(k, y, fit)
    assert fit.converged.all()
    assert fit.log_evidence.item() == pytest.approx(
        compute_dense_log_evidence(k, y, variances, noise), abs=1e-6
    )

    scale = y.var(ddof=1)
    refined = minimize(
        lambda v: -compute_dense_log_evidence(k, y, scale * v[1:], scale * v[0]),
        np.r_[noise, variances] / scale,
        bounds=[(NOISE_FLOOR, None)] + [(0, None)] * len(y),
    )
    assert -refined.fun < fit.log_evidence.item() + 1e-5


def fit_dense_rvm(kernel, y):
    """Tipping and Faul's algorithm with a full inverse at every step; returns the weights."""
    y, variances, noise = y - y.mean(), np.zeros(len(y)), y.var(ddof=1)
    for _ in range(2000):
        inverse = np.linalg.inv(noise * np.eye(len(y)) + (kernel * variances) @ kernel)
        sparsity, quality = np.diag(kernel @ inverse @ kernel), kernel @ inverse @ y
        s, q = sparsity / (1 - variances * sparsity), quality / (1 - variances * sparsity)
        best = np.maximum(q**2 - s, 0) / s**2
        current, proposed = (q**2 * v / (1 + v * s) - np.log1p(v * s) for v in (variances, best))
        if (proposed - current).max() < 1e-11:
            break
        variances[np.argmax(proposed - current)] = best[np.argmax(proposed - current)]
        noise = minimize_scalar(
            lambda noise: -compute_dense_log_evidence(kernel, y, variances, noise),
            bounds=(1e-3 * y.var(), 2 * y.var()),
            options={"xatol": 1e-9},
        ).x
    return variances * quality


@pytest.mark.parametrize("kernel", ["ill-conditioned", "rank three"])
def test_rvm_matches_dense_sequential_algorithm(kernel):
    x, y, new, _ = simulate_problem(kernel, seed=1, n_train=30)
    expected = y.mean() + new @ x.T @ fit_dense_rvm(x @ x.T, y)
    predicted = fit_rvm(make_fold(x, y)).predict(make_test_kernels(x, new))[0, 0]
    assert_allclose(predicted, expected, atol=1e-3 * np.ptp(expected))


@pytest.mark.parametrize("kernel", KERNELS)
def test_rvm_is_as_accurate_as_fastrvm(kernel):
    fastrvm = pytest.importorskip("fastrvm")
    losses, reference_losses = [], []
    for seed in range(20):
        x, y, new, truth = simulate_problem(kernel, seed)
        reference = fastrvm.RVR(kernel="linear", fit_intercept=True).fit(x, y)
        reference_losses.append(np.mean((reference.predict(new) - truth) ** 2))
        losses.append(
            np.mean((fit_rvm(make_fold(x, y)).predict(make_test_kernels(x, new)) - truth) ** 2)
        )
    # The two sometimes end on different maxima, which moves the mean error by a percent or so.
    assert np.mean(losses) <= 1.02 * np.mean(reference_losses)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("n_train", [40, 150])
def test_rvm_is_invariant_to_sample_order_and_target_units(kernel, n_train):
    x, y, new, _ = simulate_problem(kernel, seed=2, n_train=n_train)
    rng = np.random.default_rng(0)
    targets, order = (
        np.array([y, *(rng.permutation(y) for _ in range(20))]),
        rng.permutation(len(y)),
    )

    years = fit_rvm(make_fold(x, targets))
    days = fit_rvm(make_fold(x[order], 1e4 - 365 * targets[:, order]))

    assert years.converged.all()
    assert_allclose(
        (1e4 - days.predict(make_test_kernels(x[order], new))) / 365,
        years.predict(make_test_kernels(x, new)),
        atol=1e-5 * y.std(),
    )


def test_rvm_predicts_constant_target():
    x, _, new, _ = simulate_problem("white", seed=0)
    assert_allclose(
        fit_rvm(make_fold(x, np.full(len(x), 0.1))).predict(make_test_kernels(x, new)), 0.1
    )


def test_rvm_converges_on_duplicated_maps():
    x, y, *_ = simulate_problem("brain-like", seed=0, n_train=20)
    fit = fit_rvm(make_fold(np.vstack([x, x]), np.r_[y, y]))
    assert fit.converged.all()
    assert np.isfinite(fit.dual).all()
