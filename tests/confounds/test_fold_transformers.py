from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pytest
from neuroCombat import neuroCombat
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, optimize
from sklearn.svm import SVC

from bids_wrapi.confounds.basis import Confound, fit_confound_bases
from bids_wrapi.confounds.pipeline import ColumnPipeline
from bids_wrapi.estimators.fitted import FittedBatch
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import Fold, make_folds
from bids_wrapi.model_selection.tuning import Candidate, GridSearch
from bids_wrapi.runtime.executor import Executor
from tests.estimator_helpers import (
    ESTIMATOR_CASES,
    make_estimator,
    predict_plugin_variance,
)


def simulate_study(n=48, n_classes=0, harmonize="none", n_maps=1, n_columns=150, seed=0):
    """Simulate maps that depend on the target, age, sex and three sites with different gains."""
    rng, subjects = np.random.default_rng(seed), np.arange(n).repeat(n_maps)
    age, sex, sites = rng.uniform(20, 80, n), 1.0 * rng.integers(2, size=n), np.arange(n) * 3 // n
    target = rng.normal(size=n) + age / 30 + sites
    if n_classes:
        target = 1.0 * (np.argsort(np.argsort(target - sites)) * n_classes // n)
    regressors = np.column_stack([0.3 * target, (age / 50) ** 2, sex, np.eye(3)[sites]])
    maps = (regressors @ rng.normal(size=(6, n_columns)) + rng.normal(size=(n, n_columns)))[
        subjects
    ]
    maps = (5 + maps + 0.3 * rng.normal(size=maps.shape)) * (1 + sites[subjects, None] / 3)
    confounds = (Confound("age", age[subjects]), Confound("sex", sex[subjects], ("F", "M")))
    design = Design(
        target[subjects], n_classes, subjects, subjects, sites[subjects], confounds, harmonize
    )
    return design, maps.astype("f4").astype(float)


def store_feature(maps, directory):
    """Write the maps to two stores, as mkl does for regions."""
    parts = []
    for number, columns in enumerate(np.array_split(np.arange(maps.shape[1]), 2)):
        parts.append(
            KernelSource(FeatureStore.create(directory / str(number), len(maps), columns), 0.0)
        )
        parts[-1].store.write_rows(0, maps)
    return Feature("x", maps.shape[1], tuple(parts), None, ())


def make_columns(design, feature):
    return ColumnPipeline(design, np.arange(len(design.target)), [feature], None, Executor(2))


def build_natural_spline(x, knots):
    """The truncated power basis (Hastie, Tibshirani and Friedman, equation 5.4)."""
    cubes = np.maximum(x[:, None] - knots, 0) ** 3
    d = (cubes[:, :-1] - cubes[:, -1:]) / (knots[-1] - knots[:-1])
    return np.column_stack([np.ones(len(x)), x, d[:, :-1] - d[:, -1:]])


def build_covariates(design, train):
    """Make a fold whose test ages lie inside the training range."""
    age, sex = (confound.values for confound in design.confounds)
    knots = np.quantile(age[train], np.linspace(0, 1, 2 + round(len(train) ** 0.25)))
    return np.column_stack([build_natural_spline(age / 50, knots / 50), sex])


def make_interior_fold(design, test):
    age = design.confounds[0].values
    train = np.setdiff1d(np.arange(len(age)), test)
    return Fold(train, test[(age[test] > age[train].min()) & (age[test] < age[train].max())])


@pytest.mark.parametrize("harmonize", ["none", "mean"])
@pytest.mark.parametrize("test", [np.arange(0, 48, 5), np.arange(32, 48)], ids=["mixed", "a site"])
def test_confound_regression_matches_scikit_learn_on_residualized_maps(harmonize, test):
    design, maps = simulate_study(n_classes=2, harmonize=harmonize)
    train, test = fold = make_interior_fold(design, test)
    columns = build_covariates(design, train)
    if harmonize == "mean":
        columns = np.hstack([columns, np.eye(3)[design.sites]])
    x = maps - columns @ np.linalg.lstsq(columns[train], maps[train])[0]
    if harmonize == "mean" and 2 not in design.sites[train]:
        columns[test, -3:] = columns[train, -3:].mean(axis=0)  # the training sites' average
        x = maps - columns @ np.linalg.lstsq(columns[train], maps[train])[0]
    x /= np.sqrt((x[train] ** 2).sum(axis=1).mean())
    if harmonize == "mean":  # only the training samples have terms for the sites and confounds
        basis = linalg.orth(columns[train] - columns[train].mean(axis=0), 1e-9)
        x = np.pad(x, [(0, 0), (0, basis.shape[1])])
        x[train, -basis.shape[1] :] = basis * np.sqrt(len(train) / basis.shape[1])
    reference = SVC(kernel="linear", class_weight="balanced", tol=1e-8)
    expected = reference.fit(x[train], design.target[train] == 0).decision_function(x[test])

    pipeline = KernelPipeline(make_estimator("svm", 2), (maps @ maps.T)[None], design)
    data, fit, _ = pipeline.fit_fold(design.target[None], fold)

    assert_allclose(fit.predict(data.test)[0, 0], expected, atol=1e-4)


@pytest.mark.parametrize("n_kernels", [1, 2])
def test_gp_with_confounds_matches_universal_kriging(n_kernels):
    design, maps = simulate_study(harmonize="mean", n_columns=20)
    train, test = fold = make_interior_fold(design, np.arange(0, 48, 5))
    columns = np.hstack([build_covariates(design, train), np.eye(3)[design.sites, 1:]])
    kernels = np.array([x @ x.T for x in np.split(maps - maps.mean(axis=0), n_kernels, axis=1)])
    contrasts = linalg.null_space(columns[train].T)

    def covariance(logs):
        return np.tensordot(np.exp(logs[1:]), kernels, 1) + np.exp(logs[0]) * np.eye(48)

    def deviance(logs):
        c, y = (
            contrasts.T @ covariance(logs)[np.ix_(train, train)] @ contrasts,
            design.target[train],
        )
        return np.linalg.slogdet(c)[1] + y @ contrasts @ np.linalg.solve(c, y @ contrasts)

    c = covariance(optimize.minimize(deviance, [0] + [-4] * n_kernels, tol=1e-9).x)
    zeros = np.zeros((columns.shape[1],) * 2)
    system = np.block([[c[np.ix_(train, train)], columns[train]], [columns[train].T, zeros]])
    cross = np.hstack([c[np.ix_(test, train)], columns[test]])
    weights = np.linalg.solve(system, cross.T).T

    pipeline = KernelPipeline(make_estimator("gp", 0), kernels, design)
    (actual,) = pipeline.predict_folds([fold], Executor(), "")

    assert_allclose(
        actual.predictions[0], weights[:, : len(train)] @ design.target[train], atol=1e-4
    )
    data, fit, _ = pipeline.fit_fold(design.target[None], fold)
    variance = predict_plugin_variance(fit, data.test)[0, 0]
    assert_allclose(variance, c[test, test] - (weights * cross).sum(axis=1), rtol=1e-3)
    expected_baselines = columns[test] @ np.linalg.lstsq(columns[train], design.target[train])[0]
    assert_allclose(actual.baselines[0], expected_baselines)


@pytest.mark.parametrize("name", ["gp", "rvm", "mkl"])
@pytest.mark.parametrize("n_maps", [1, 2])
def test_noise_estimate_excludes_removed_directions(name, n_maps):
    design, _ = simulate_study(harmonize="mean", n_maps=n_maps)
    noise, rows = np.random.default_rng(1).normal(size=(48, 40)), np.arange(48 * n_maps)
    maps = noise[design.subjects]
    pipeline = KernelPipeline(make_estimator(name, 0), (maps @ maps.T)[None], design)
    data, fit, _ = pipeline.fit_fold(design.target[None], Fold(rows, rows[:0]))
    assert fit.noise_variance[0, 0] > 0.3 * data.targets.var()


@dataclass
class Interpolator:
    """Fits the training targets exactly if `gain` is 1, and predicts their mean if it is 0."""

    gain: float

    def fit(self, training, targets):
        inverse = np.linalg.pinv(training.kernels[0], hermitian=True, rtol=1e-9)
        dual, bias = self.gain * targets @ inverse, targets.mean(axis=2)
        return FittedBatch(dual[:, :, None], bias, np.ones(bias.shape, bool))


def test_score_candidates_is_unbiased_by_confound_removal():
    scores = []
    for seed in range(20):
        design, _ = simulate_study(n=24, harmonize="mean", seed=seed)
        maps, rows = np.random.default_rng(seed).normal(size=(24, 3000)), np.arange(24)
        pipeline = KernelPipeline(None, (maps @ maps.T)[None], design)
        data, _ = pipeline.prepare_fold(design.target[None], Fold(rows, rows[:0]))
        candidates = [Candidate(Interpolator(gain), np.array([0]), {}) for gain in (1, 0)]
        search = GridSearch(candidates, uses_evidence=False, is_classifier=False)
        scores.append(search.score_candidates(data.training, data.targets)[:, 0])
    assert np.divide(*np.sum(scores, axis=0)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize(("estimator", "n_classes"), ESTIMATOR_CASES)
@pytest.mark.parametrize(("harmonize", "cv"), [("mean", "kfold:3"), ("combat", "site")])
def test_transformers_never_leak_held_out_targets(estimator, n_classes, harmonize, cv, tmp_path):
    design, maps = simulate_study(24, n_classes, harmonize, n_maps=2, n_columns=60)
    feature, fold = (
        store_feature(maps, tmp_path),
        make_folds(design, cv, np.random.default_rng(0))[0],
    )

    def predict(target):
        changed_design = replace(design, target=target)
        kernels = np.array([x @ x.T for x in np.split(maps, 2, axis=1)])
        columns = make_columns(changed_design, feature).take(np.arange(48))
        return KernelPipeline(estimator, kernels, changed_design, columns).predict_folds(
            [fold], Executor(), ""
        )[0]

    changed = (design.target + 1) % n_classes if n_classes else design.target**2
    held_out = np.isin(np.arange(48), fold.test)
    before, after = predict(design.target), predict(np.where(held_out, changed, design.target))
    for name in ("outputs", "predictions", "baselines", "variances", "probabilities"):
        assert_array_equal(getattr(after, name), getattr(before, name))
    assert not np.allclose(predict(changed).outputs, before.outputs, atol=0)


def harmonize_maps(design, maps, fold, directory):
    feature = store_feature(maps, directory)
    fitted = make_columns(design, feature).fit(feature, 0.0, fold)
    blocks = [fitted.transform(store.read_block(0)) for store in feature.stores]
    return np.hstack([block.values + block.mean for block in blocks])


@pytest.mark.parametrize("with_confounds", [False, True])
def test_combat_matches_neurocombat_on_training_samples(with_confounds, tmp_path):
    design, maps = simulate_study(harmonize="combat")
    design = replace(design, target=np.random.default_rng(1).normal(size=48))
    train, _ = fold = make_interior_fold(design, np.arange(0, 48, 5))
    variables = pd.DataFrame(build_covariates(design, train)[train, 1:]).add_prefix("c")
    if not with_confounds:
        design, variables = replace(design, confounds=()), variables.iloc[:, :0]
    table = variables.assign(site=design.sites[train])
    expected = neuroCombat(maps[train].T, table, "site", continuous_cols=list(variables))["data"].T

    actual = harmonize_maps(design, maps, fold, tmp_path)[: len(train)]

    # neuroCombat holds its covariates in float32, and stops iterating at a change of 1e-4.
    assert_allclose(actual, expected, atol=1e-4 * maps.std())
    assert np.abs(actual - maps[train]).mean() > 0.5


def test_combat_scales_match_neurocombat_with_target_as_covariate(tmp_path):
    rng, rows = np.random.default_rng(0), np.arange(90)
    sites = rows % 3
    age = 50 + rng.uniform(-1, 1, 90) * np.array([30, 15, 5])[sites]
    slopes = rng.choice([-0.2, 0.2], 40)
    maps = np.outer(age, slopes) + rng.normal(size=(90, 40)) * np.array([1, 1, 1.5])[sites, None]
    design = Design(age, 0, rows, rows, sites, harmonize="combat")
    table = pd.DataFrame({"site": sites, "age": age})
    estimates = neuroCombat(maps.T, table, "site", continuous_cols=["age"])["estimates"]

    feature = store_feature(maps, tmp_path)
    (combat,) = make_columns(design, feature).fit_all(feature, 0.0).transformers

    # The shifts include the target's effect, which slightly changes the shrinkage and the scales.
    assert_allclose(combat.scale, estimates["delta.star"] ** -0.5, rtol=0.02)


@pytest.mark.parametrize("test", [np.arange(32, 48), np.array([40])], ids=["a site", "a subject"])
def test_combat_leaves_maps_of_new_site_unchanged(tmp_path, test):
    design, maps = simulate_study(harmonize="combat")
    maps[:, 0] = 7  # a column without variance is unchanged
    actual = harmonize_maps(design, maps, Fold(np.arange(32), test), tmp_path)
    assert_allclose(actual[32:], maps[test])
    assert_array_equal(actual[:, 0], 7)


@pytest.mark.parametrize("test", [np.arange(0, 48, 5), np.arange(32, 48)], ids=["mixed", "a site"])
def test_compute_kernels_restores_site_shifts_in_standardized_units(tmp_path, test):
    design, maps = simulate_study(harmonize="combat")
    train, test = fold = make_interior_fold(design, test)
    feature = replace(store_feature(maps, tmp_path), is_standardized=True)
    columns = make_columns(design, feature)
    combat, _ = columns.fit(feature, 0.0, fold).transformers
    values = harmonize_maps(design, maps, fold, tmp_path) - combat.mean
    shifts = np.zeros((3, maps.shape[1]))
    shifts[: len(combat.shift)] = combat.shift - combat.shift[design.sites[train]].mean(axis=0)
    x = (values + shifts[design.sites[np.r_[train, test]]]) / values[: len(train)].std(axis=0)
    expected = [half @ half.T for half in np.split(x, 2, axis=1)]
    assert_allclose(columns.compute_kernels(fold), expected, atol=1e-8)


def test_fit_confound_bases_extrapolates_linearly_and_gives_codes_knots():
    values, groups = np.random.default_rng(0).uniform(0, 1, 100), np.arange(100)
    smooth, coded, binary = fit_confound_bases(
        [Confound("a", values), Confound("b", groups % 9.0), Confound("c", groups % 2.0)], groups
    )
    assert (len(smooth.points), len(coded.points), len(binary.points)) == (5, 9, 2)
    out_of_range = np.array([-3.0, 0.5, 4.0])
    assert_allclose(
        np.diff(smooth.build_columns(out_of_range) @ smooth.points), np.diff(out_of_range)
    )
