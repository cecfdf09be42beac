"""Gaussian-process regression, and the estimators built on it."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import null_space
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import WhiteKernel
from sklearn.linear_model import Ridge

from benchmarks.peers import build_covariance, fit_scikit_learn_gp
from bids_wrapi.linalg.spectrum import Spectrum
from tests.estimator_helpers import (
    fit_estimator,
    make_fold,
    make_test_kernels,
    predict_plugin_variance,
    simulate_features,
)

fit_gp = partial(fit_estimator, "gp", 0)
fit_ridge = partial(fit_estimator, "ridge", 0)
fit_mkl = partial(fit_estimator, "mkl", 0)
fit_lda = partial(fit_estimator, "lda", 2)

FEATURES = {
    "one": [(1000, 0.5)],
    "one white": [(3000, 0)],
    "one of rank three": [(3, 0)],
    "two": [(1000, 0.5), (20, 0)],
    "three": [(1000, 0.5), (1000, 0.3), (3, 0)],
}


def simulate_problem(shapes, seed, signal=8.0, n=40):
    rng = np.random.default_rng([seed, len(shapes)])
    xs, new_xs = map(
        list,
        zip(
            *(simulate_features(n, 5, *shape, [seed, i]) for i, shape in enumerate(shapes)),
            strict=True,
        ),
    )
    y = 70 + signal * sum(x @ rng.normal(size=x.shape[1]) for x in xs[:2]) + 4 * rng.normal(size=n)
    return xs, new_xs, y


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("signal", [0, 8])
def test_gp_matches_scikit_learn_at_fitted_hyperparameters(features, signal):
    xs, new_xs, y = simulate_problem(FEATURES[features], seed=0, signal=signal)
    data = make_fold(xs, y, new_xs)
    fit = fit_gp(data)
    noise = fit.noise_variance.item()

    def fit_reference(constant, target):
        kernel, train, test = build_covariance(data, fit.kernel_weights[0, 0], constant)
        return GaussianProcessRegressor(kernel + WhiteKernel(noise), alpha=0, optimizer=None).fit(
            train, target
        ), test

    at_best_constant, _ = fit_reference(y.mean() ** 2 - noise / len(y), y)
    assert fit.log_evidence.item() == pytest.approx(
        at_best_constant.log_marginal_likelihood_value_, abs=1e-6
    )
    # A wide constant stands for the flat prior, to within noise / (n * constant).
    flat, test = fit_reference(1e7, y - y.mean())
    mean, sd = flat.predict(test, return_std=True)
    assert_allclose(fit.predict(data.test)[0, 0], y.mean() + mean, atol=1e-6)
    assert_allclose(predict_plugin_variance(fit, data.test)[0, 0], sd**2, rtol=1e-6)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("signal", [0, 3, 20])
def test_gp_evidence_reaches_scikit_learn_optimum(features, signal):
    for seed in range(6):
        xs, new_xs, y = simulate_problem(FEATURES[features], seed, signal)
        data = make_fold(xs, y, new_xs)
        fit = fit_gp(data)
        assert fit.converged.all()
        reference, _ = fit_scikit_learn_gp(data, y)
        assert fit.log_evidence.item() > reference.log_marginal_likelihood_value_ - 1e-6


@pytest.mark.slow
def test_gp_finds_highest_of_several_maxima():
    rng = np.random.default_rng(5)
    for seed in range(150):
        shapes = [
            (rng.choice([1, 3, 10, 50]), rng.choice([0, 0.5, 1.5]))
            for _ in range(rng.integers(2, 5))
        ]
        xs, new_xs, y = simulate_problem(
            shapes, seed, rng.choice([0, 2, 8]), n=rng.choice([10, 20, 40])
        )
        data = make_fold(xs, y, new_xs)
        reference, _ = fit_scikit_learn_gp(data, y)
        assert fit_gp(data).log_evidence.item() > reference.log_marginal_likelihood_value_ - 1e-6


@pytest.mark.parametrize("fit_batch", [fit_gp, fit_ridge, fit_mkl])
@pytest.mark.parametrize("features", ["one", "two"])
def test_fit_is_invariant_to_target_units_and_origin(fit_batch, features):
    xs, new_xs, y = simulate_problem(FEATURES[features], seed=1)
    data = make_fold(xs, [y, (y - y.mean()) / 1e4, np.full(len(y), 0.1)], new_xs)
    years, scaled, constant = fit_batch(data).predict(data.test)[:, 0]
    assert_allclose(1e4 * scaled + y.mean(), years, atol=1e-6)
    assert_allclose(constant, 0.1)


def test_gp_random_effect_matches_dense_model():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(14), rng.integers(1, 6, 14))
    x, new = simulate_features(len(groups), 4, 10, 0, seed=1)
    y = (
        5
        + x @ rng.normal(size=10)
        + rng.normal(size=14)[groups]
        + 0.5 * rng.normal(size=len(groups))
    )
    data = make_fold(x, y, new, groups)
    fit = fit_gp(data)

    parts = np.array([x @ x.T, groups[:, None] == groups, np.eye(len(y))])
    contrasts = null_space(np.ones((1, len(y))))
    t = np.exp(
        minimize(
            lambda v: (
                -multivariate_normal.logpdf(
                    y @ contrasts, cov=contrasts.T @ np.tensordot(np.exp(v), parts, 1) @ contrasts
                )
            ),
            np.zeros(3),
        ).x
    )
    cross = t[0] * new @ x.T + 1e6
    solved = np.linalg.solve(np.tensordot(t, parts, 1) + 1e6, cross.T).T
    assert_allclose(fit.predict(data.test)[0, 0], solved @ y, atol=1e-3)
    assert_allclose(
        predict_plugin_variance(fit, data.test)[0, 0],
        t[0] * (new**2).sum(axis=1) + t[1] + t[2] + 1e6 - (solved * cross).sum(axis=1),
        rtol=1e-3,
    )


@pytest.mark.parametrize("seed", range(4))
def test_gp_estimation_error_matches_finite_differences(seed):
    xs, new_xs, y = simulate_problem([(30, 0), (20, 0)], seed)
    data = make_fold(xs, y, new_xs)
    fit = fit_gp(data)
    t, contrasts = (
        np.append(fit.kernel_weights, fit.noise_variance),
        null_space(np.ones((1, len(y)))),
    )
    parts = contrasts.T @ np.array([*data.training.kernels, np.eye(len(y))]) @ contrasts

    def predict(v):
        return (
            np.tensordot(v[:2], data.test.kernels, 1)
            @ contrasts
            @ np.linalg.solve(np.tensordot(v, parts, 1), y @ contrasts)
        )

    slopes = np.array([(predict(t + step) - predict(t - step)) / 2e-4 for step in 1e-4 * np.eye(3)])
    inverse = np.linalg.inv(np.tensordot(t, parts, 1))
    products = parts @ inverse @ (y @ contrasts)
    information = products @ inverse @ products.T / 2 + 12 / t.sum() ** 2 * np.eye(3)
    in_model = np.append(t[:2] > 1e-6 * t.sum(), True)
    slopes, information = slopes[in_model], information[in_model][:, in_model]
    assert_allclose(
        (fit.predict_std(data.test) ** 2 - predict_plugin_variance(fit, data.test))[0, 0],
        2 * np.sum(slopes * np.linalg.solve(information, slopes), axis=0),
        rtol=1e-5,
    )


def test_gp_averages_maps_with_repeated_target():
    rng = np.random.default_rng(0)
    (x,), (new,), y = simulate_problem(FEATURES["one"], seed=0, n=20)
    groups = np.repeat(np.arange(20), rng.integers(1, 4, 20))
    changes = 0.01 * rng.normal(size=(len(groups), x.shape[1]))
    changes -= np.array([changes[groups == group].mean(axis=0) for group in groups])
    maps = x[groups] + changes
    repeated = make_fold(maps - maps.mean(axis=0), y[groups], new - maps.mean(axis=0), groups)
    unrepeated = make_fold(x, y, new)

    fit, expected = fit_gp(repeated), fit_gp(unrepeated)

    assert_allclose(fit.predict(repeated.test), expected.predict(unrepeated.test))
    assert_allclose(
        fit.predict_std(repeated.test) ** 2,
        expected.predict_std(unrepeated.test) ** 2
        + np.mean((changes @ x.T @ expected.dual[0, 0, 0]) ** 2),
    )


def test_ridge_matches_scikit_learn_at_evidence_optimum():
    (x,), (new,), y = simulate_problem([(30, 0.5)], seed=0)
    gp = fit_gp(make_fold(x, y))
    reference = Ridge(alpha=(gp.noise_variance / gp.kernel_weights).item()).fit(x, y)
    fit = fit_ridge(make_fold(x, y))
    assert_allclose(fit.dual[0, 0, 0] @ x, reference.coef_, atol=1e-8)
    assert_allclose(fit.predict(make_test_kernels(x, new))[0, 0], reference.predict(new))


def encode_classes(classes):
    return np.where(
        classes == np.arange(classes.max() + 1 if classes.max() > 1 else 1)[:, None], 1.0, -1.0
    )[None]


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.parametrize("n_features", [8, 200])
def test_lda_weights_match_fisher_discriminant_with_shrinkage(n_classes, n_features):
    x, _ = simulate_features(50, 0, n_features, 0.7, seed=0)
    classes = (
        x[:, :n_classes] / x[:, :n_classes].std(axis=0)
        + np.random.default_rng(1).normal(size=(50, n_classes))
    ).argmax(axis=1)
    indicators = np.eye(n_classes)[classes] / np.sqrt(np.bincount(classes))
    spectrum = Spectrum.from_kernel(x @ x.T, x[:, :0])
    ratio = spectrum.maximize_evidence(
        ((indicators.T @ spectrum.vectors) ** 2).sum(axis=0)[None]
    ).ratio
    means = np.array([x[classes == c].mean(axis=0) for c in range(n_classes)])
    within = (x - means[classes]).T @ (x - means[classes])
    expected = np.linalg.solve(within + np.eye(n_features) / ratio, means.T).T
    expected = expected[:1] - expected[1:] if n_classes == 2 else expected

    weights = fit_lda(make_fold(x, encode_classes(classes))).dual[0, :, 0] @ x

    assert_allclose(
        weights / np.linalg.norm(weights), expected / np.linalg.norm(expected), atol=1e-6
    )


def test_lda_matches_scikit_learn_for_collinear_class_means():
    rng = np.random.default_rng(0)
    classes = np.tile([0, 1, 1, 2, 2, 2], 100)
    # Correlated, but with no direction so faint that shrinkage would rightly drop it.
    x = (rng.normal(size=(600, 4)) + np.outer(classes, [3, 0, 0, 0])) @ (np.eye(4) + 0.5)
    x -= x[:300].mean(axis=0)
    x /= np.sqrt(x[:300].var(axis=0).sum())
    data = make_fold(x[:300], encode_classes(classes[:300]), x[300:])
    reference = LinearDiscriminantAnalysis(priors=np.ones(3) / 3).fit(x[:300], classes[:300])
    assert (
        np.mean(fit_lda(data).predict(data.test)[0].argmax(axis=0) == reference.predict(x[300:]))
        > 0.97
    )


def test_mkl_selects_informative_kernels_at_evidence_maximum():
    xs, _, y = simulate_problem([(10, 0)] * 30, seed=0, n=80)
    fit = fit_mkl(make_fold(xs, y))
    t = np.append(fit.kernel_weights[0, 0], fit.noise_variance)
    assert fit.converged.all()
    assert set(np.argsort(-t[:-1])[:2]) == {0, 1}
    assert np.mean(t == 0) > 0.4

    contrasts = null_space(np.ones((1, 80)))
    parts = contrasts.T @ np.array([*(x @ x.T for x in xs), np.eye(80)]) @ contrasts

    def deviance(v):
        return -multivariate_normal.logpdf(y @ contrasts, cov=np.tensordot(v, parts, 1))

    assert -deviance(t) == pytest.approx(fit.log_evidence.item(), abs=1e-6)
    assert minimize(deviance, t, bounds=[(0, None)] * 30 + [(1e-6, None)]).fun > deviance(t) - 1e-5
