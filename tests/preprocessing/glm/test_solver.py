import numpy as np
import pytest
from nilearn.glm.first_level import run_glm
from numpy.testing import assert_allclose
from scipy.signal import lfilter

from bids_wrapi.preprocessing.glm.solver import estimate_contrasts
from tests.fmri_helpers import build_block_design

TIMES = 2.0 * np.arange(80)
ONSETS = {"a": [10, 70, 120], "b": [40, 95]}


@pytest.mark.parametrize("censored", [[], [0, 1, 30, 79]])
def test_estimate_contrasts_matches_nilearn(censored):
    rng = np.random.default_rng(0)
    confounds = {"csf": 1e4 + rng.normal(size=80), "rot_x": 1e-4 * rng.normal(size=80)}
    design = build_block_design(ONSETS, TIMES, confounds, censored, contrast=("d:a - 2*b",))
    series = 1000 + lfilter([1], [1, -0.5], rng.normal(size=(80, 40)), axis=0)
    matrix = design.matrix.to_numpy()
    labels, fits = run_glm(series, matrix / np.abs(matrix).max(axis=0))
    expected = np.empty(40)
    for label, fit in fits.items():
        expected[labels == label] = [1, -2] / np.abs(matrix).max(axis=0)[:2] @ fit.theta[:2]

    series[censored] = np.nan
    actual = estimate_contrasts(series, design.orthonormal, design.is_censored)

    assert len(fits) > 10
    assert_allclose(actual[0], expected, atol=1e-6)


def test_estimate_contrasts_ignores_redundant_confounds():
    rng = np.random.default_rng(0)
    motion = rng.normal(size=80)
    series = rng.normal(size=(80, 5))
    redundant = {"x": motion, "copy": 3 * motion, "flat": np.ones(80), "zero": np.zeros(80)}
    designs = [build_block_design(ONSETS, TIMES, table) for table in ({"x": motion}, redundant)]

    assert_allclose(*(estimate_contrasts(series, d.orthonormal, d.is_censored) for d in designs))
