import itertools

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy.stats import binom

from bids_wrapi.analyses.comparison import SlopeDifferences
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.store import Block
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.interaction import N_BALANCING_ITERATIONS
from bids_wrapi.model_selection.permutations import draw_sign_flips
from bids_wrapi.stats.regions import Parcellation

SUBGROUPS = np.split(np.arange(40), [16, 29])
LABELS = np.array([0, 0, 1, 1, 1, 2])


def compute_statistics(design, maps, flips, subgroups=SUBGROUPS, labels=LABELS):
    feature = Feature(
        "x", len(labels), (KernelSource(None, 0.0),), Parcellation([labels], [3]), ("atlas",)
    )
    reducer = SlopeDifferences(subgroups, design, flips, feature, None)
    for columns in np.split(np.arange(len(labels)), [4]):
        reducer.collect(reducer.reduce(0, Block(maps[:, columns], 0 * columns, columns)))
    return reducer.split_by_atlas()[0]


@pytest.fixture
def study():
    rng, subjects = np.random.default_rng(0), np.arange(40)
    sites, sex = subjects % 2, 1.0 * rng.integers(2, size=40)
    target = rng.normal(50, 10, 40) + 10 * sites
    maps = rng.normal(size=(40, 6)) * (1 + subjects // 16)[:, None] + (0.1 * target + sex)[:, None]
    design = Design(target, 0, subjects, subjects, sites, (Confound("sex", sex, ("F", "M")),))
    return design, maps, draw_sign_flips(subjects, 7, rng)


@pytest.mark.parametrize("scale", [1, 1e-25])
def test_add_differences_matches_statsmodels_for_every_flip(study, scale):
    design, maps, flips = study
    slopes, variances, errors = np.zeros((3, 3, 6, len(flips)))
    nuisance = np.column_stack([np.ones(40), design.sites, design.confounds[0].values])
    for flip, (subgroup, rows) in itertools.product(range(len(flips)), enumerate(SUBGROUPS)):
        residualizer = np.eye(len(rows)) - nuisance[rows] @ np.linalg.pinv(nuisance[rows])
        regressor = target = residualizer @ design.target[rows]
        values, relative_norm = maps[rows], 1
        if flip:
            squares = target**2
            for _ in range(N_BALANCING_ITERATIONS):
                squares = squares * target**2 / (residualizer**2 @ squares)
            regressor = residualizer @ (flips[flip, rows] * np.sign(target) * np.sqrt(squares))
            relative_norm = np.sqrt(regressor @ regressor / (squares @ np.diag(residualizer)))
            regressor *= np.linalg.norm(target) / np.linalg.norm(regressor)
            errors[subgroup, :, flip] = (
                regressor @ sm.OLS(values, target).fit().resid / (target @ target)
            )
            estimates = slopes[..., 0] - errors[..., flip - 1]
            common = np.average(estimates, axis=0, weights=1 / variances[..., 0])
            values = values - np.outer(target, common)
        for column in range(6):
            fit = sm.OLS(values[:, column], np.column_stack([regressor, nuisance[rows]])).fit()
            slopes[subgroup, column, flip] = fit.params[0] * relative_norm
            variances[subgroup, column, flip] = fit.bse[0] ** 2

    def pool_slopes(subgroups):
        weights = 1 / variances[subgroups]
        return np.average(slopes[subgroups], axis=0, weights=weights), 1 / weights.sum(axis=0)

    def compute_contrast(a, b):
        (slope_a, variance_a), (slope_b, variance_b) = pool_slopes(a), pool_slopes(b)
        return average_by_region((slope_a - slope_b) ** 2 / (variance_a + variance_b)).mean(axis=0)

    def average_by_region(values):
        return np.array([values[region == LABELS].mean(axis=0) for region in (0, 1)])

    regions, pairs = compute_statistics(design, maps * scale, flips)

    q = ((slopes - pool_slopes([0, 1, 2])[0]) ** 2 / variances).sum(axis=0)
    assert_allclose(regions[0], average_by_region(q), rtol=1e-4)
    rest = [compute_contrast([a], [b for b in range(3) if b != a]) for a in range(3)]
    assert_allclose(regions[1:].mean(axis=1), rest, rtol=1e-4)
    expected = [compute_contrast([a], [b]) for a, b in itertools.combinations(range(3), 2)]
    assert_allclose(pairs, expected, rtol=1e-4)


@pytest.mark.parametrize("noisier", ["patients", "some subjects"])
def test_add_differences_is_calibrated_under_heteroscedastic_noise(noisier):
    rng, subjects, p = np.random.default_rng(0), np.arange(160), []
    for _ in range(60):
        is_patient, age = 1.0 * (subjects % 4 == 0), Confound("age", rng.normal(size=160))
        design = Design(is_patient, 2, subjects, subjects, 0 * subjects, (age,))
        sd = 1 + 0.4 * is_patient if noisier == "patients" else rng.lognormal(0, 0.25, 160)
        maps = rng.normal(size=(160, 500)) * sd[:, None] + is_patient[:, None]
        flips, subgroups = draw_sign_flips(subjects, 39, rng), np.split(subjects, 8)
        overall = compute_statistics(design, maps, flips, subgroups, np.zeros(500, int))[0][0, 0]
        p.append(np.mean(overall >= overall[0]))
    assert np.sum(np.array(p) <= 0.05) <= binom.isf(1e-3, 60, 0.05)


def test_group_regression_excludes_subgroup_with_constant_target(study):
    design, maps, flips = study
    design.target[SUBGROUPS[1]] = 50
    regions, pairs = compute_statistics(design, maps, flips)
    assert np.isnan(regions[2]).all()
    assert np.isnan(pairs[[0, 2]]).all()
    assert_allclose(pairs[1], regions[0].mean(axis=0), rtol=1e-4)
