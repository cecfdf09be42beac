from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge

from bids_wrapi.confounds.basis import Confound, build_confound_matrix
from bids_wrapi.model_selection import site_ridge
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.linear_rule import build_average_predictor, fit_linear_rule
from bids_wrapi.model_selection.site_ridge import SiteRidge
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor


def simulate_site(seed, count=24, levels=("F", "M")):
    rng = np.random.default_rng(seed)
    maps = rng.normal(size=(count, 30))
    subjects = np.arange(count)
    confounds = (
        Confound("motion", rng.normal(seed, 1, count)),
        Confound("sex", 1.0 * (subjects % len(levels)), levels),
    )
    target = maps[:, 0] + confounds[0].values + confounds[1].values + rng.normal(size=count)
    return maps, Design(target, 0, subjects, subjects, 0 * subjects, confounds)


def test_fit_matches_scikit_learn_at_the_floor_of_the_ratio():
    maps, design = simulate_site(0)
    design = replace(design, confounds=())
    centered = maps - maps.mean(axis=0)

    dual, _ = SiteRidge((maps @ maps.T)[None], design, min_ratio=1e3).fit()

    penalty = np.sum(centered**2) / len(maps) / 1e3
    assert_allclose(dual[0, 0] @ maps, Ridge(penalty).fit(maps, design.target).coef_, atol=1e-9)


def test_fit_with_prior_matches_posterior_mean_by_dense_algebra(monkeypatch):
    monkeypatch.setattr(site_ridge, "GAINS", np.array([0.5, 1, 2]))
    maps, design = simulate_site(0)
    design = replace(design, confounds=())
    prior_weights = np.eye(30)[0]

    dual, gain = SiteRidge((maps @ maps.T)[None], design, prior=maps[None, :, 0]).fit()

    maps = maps - maps.mean(axis=0)
    scale = np.sum(maps**2) / 24
    posterior, weights = [], []
    for ratio in site_ridge.RATIOS:
        covariance = np.eye(24) + ratio * maps @ maps.T / scale
        for factor in site_ridge.GAINS:
            remainder = design.target - design.target.mean() - factor * maps[:, 0]
            alpha = np.linalg.solve(covariance, remainder)
            evidence = np.linalg.det(covariance) ** -0.5 * (remainder @ alpha) ** (-23 / 2)
            posterior.append(evidence * np.exp(-((np.log(factor) / 0.8) ** 2) / 2))
            weights.append(factor * prior_weights + ratio * alpha @ maps / scale)
    expected = np.average(weights, axis=0, weights=posterior)
    assert_allclose(gain * prior_weights + dual[0, 0] @ maps, expected, atol=1e-9)


def test_cross_validate_does_not_use_held_out_target():
    maps, design = simulate_site(0)
    folds = make_folds(design, "loso", None)[:2]
    folds[1] = folds[1]._replace(train=np.arange(12), test=np.arange(1, 24))
    changed = replace(design, target=design.target + 50 * np.eye(24)[0])

    before, after = (
        SiteRidge((maps @ maps.T)[None], item, prior=maps[None, :, 0])
        .cross_validate(folds, Executor())
        .predictions[0]
        for item in (design, changed)
    )

    assert after[0] == before[0]
    assert after[20] != before[20]


def test_fit_linear_rule_gives_rare_category_no_effect():
    maps, design = simulate_site(0)
    sex = Confound("sex", 1.0 * (np.arange(24) < 2), ("F", "M"))

    (effect,) = fit_linear_rule(maps[None, :, 0], replace(design, confounds=(sex,))).effects

    assert not effect.in_maps.any()
    assert not effect.in_target.any()


def test_build_average_predictor_averages_each_sites_least_squares_fit():
    """The second site spells its categories differently."""
    sites = [simulate_site(0), simulate_site(1, 30, ("female", "male"))]
    rules = [fit_linear_rule(maps[None, :, 0], design) for maps, design in sites]
    fractions = np.array([0.3, 0.7])
    values = [np.array([-1.0, 0.5, 9.0]), np.array([0.0, 1.0, 1.0])]

    predictor = build_average_predictor(rules, fractions, {}, is_classifier=False)

    def predict_by_regression(design, response):
        regressors = [np.ones(len(response)), *(item.values for item in design.confounds)]
        return np.linalg.lstsq(np.transpose(regressors), response)[0] @ [np.ones(3), *values]

    columns = build_confound_matrix(predictor.confounds, values, 3)
    baselines = [predict_by_regression(design, design.target) for _, design in sites]
    offsets = [predict_by_regression(design, design.target - maps[:, 0]) for maps, design in sites]
    assert_allclose(
        predictor.mean_target + columns @ predictor.in_target[:, 0], fractions @ baselines
    )
    outputs = predictor.intercept + columns @ (predictor.in_target - predictor.in_maps)
    assert outputs[:, 0] == pytest.approx(fractions @ offsets)
