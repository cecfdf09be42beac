"""Error scales and probabilities from held-out predictions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.calibration import _sigmoid_calibration

from benchmarks.saved_models import fit_maps, make_design
from bids_wrapi.model_selection import calibration
from bids_wrapi.runtime.executor import Executor


def test_fit_probability_model_matches_scikit_learn():
    rng = np.random.default_rng(0)
    target = 1.0 * (np.arange(50) % 4 > 0)
    decisions = 1e4 * (rng.normal(size=50) - 1.5 * target)
    slope, intercept = _sigmoid_calibration(decisions, target == 0)

    model = calibration.fit_probability_model(decisions[None], make_design(target, 2))

    expected = 1 / (1 + np.exp(slope * decisions + intercept))
    assert_allclose(model.predict_proba(decisions[None])[0], expected, atol=1e-4)


@pytest.mark.parametrize("scale", [-1.0, 0.0])
def test_fit_probability_model_gives_class_proportions_for_uninformative_decisions(scale):
    target = np.repeat([0.0, 1, 2], [100, 200, 300])
    decisions = scale * (target == np.arange(3)[:, None])

    model = calibration.fit_probability_model(decisions, make_design(target, 3))

    assert model.slope == 0
    assert_allclose(model.predict_proba(decisions)[:, 0], [1 / 6, 2 / 6, 3 / 6], atol=2e-3)


def test_estimate_error_scale_gives_student_bounds_that_follow_each_site():
    errors = np.tile([1.0, -1.0], 50) * np.repeat([1, 5], 50)
    design = make_design(errors, sites=np.repeat([0, 1], 50))

    scale = calibration.estimate_error_scale(errors, design, new_site_sd=9.0)

    assert 1.959964 * scale.pooled == pytest.approx(stats.t.ppf(0.975, 99) * np.sqrt(13))
    first, second, new = scale.select_sd(["0", "1"], np.array([0, 1, -1]))
    assert 1 < first < 1.5 < 4.8 < second < 5.2
    assert new == 9
    assert scale._replace(new_site=None).select_sd([], np.array([-1])) == scale.pooled


@pytest.mark.parametrize("site_count", [1, 4])
@pytest.mark.parametrize("distribution", [stats.uniform(-1, 2), stats.t(3)])
def test_match_error_quantile_covers_errors_that_are_not_normal(distribution, site_count):
    sites = np.arange(80) % site_count
    design = make_design(np.zeros(80), sites=sites)
    coverages = []
    for errors in distribution.rvs((100, 80), random_state=0) * (1 + sites):
        scale = calibration.estimate_error_scale(errors, design, None)
        scale = calibration.match_error_quantile(scale, errors, design)
        bounds = 1.96 * scale.select_sd(design.site_names, sites) / (1 + sites)
        coverages.append(2 * distribution.cdf(bounds) - 1)

    assert np.mean(coverages) == pytest.approx(0.95, abs=0.01)


def test_estimate_new_site_sd_has_one_degree_of_freedom_per_site_for_pure_offsets():
    sites = np.repeat([0, 1, 2], [5, 50, 500])
    errors = np.array([2.0, -2.0, 2.0])[sites]

    sd = calibration.estimate_new_site_sd(errors, make_design(errors, sites=sites))

    assert 1.959964 * sd == pytest.approx(2 * stats.t.ppf(0.975, 3))


@pytest.mark.parametrize(("sizes", "expected"), [([12], 0), ([12, 2], 0), ([12, 2, 2], 4)])
def test_predict_held_out_sites_skips_folds_that_cannot_be_trained(sizes, expected):
    rng = np.random.default_rng(0)
    sites = np.repeat(np.arange(len(sizes)), sizes)
    design = make_design(rng.normal(size=len(sites)), sites=sites)
    pipeline = fit_maps(rng.normal(size=(len(sites), 5)), design, cv="kfold:2").pipeline

    predicted = calibration.predict_held_out_sites(pipeline, Executor(), ())

    assert (len(predicted[0]) if predicted else 0) == expected
