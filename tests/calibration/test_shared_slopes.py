"""Short runs of the simulations in benchmarks/sharing.py."""

import pandas as pd
import pytest
from scipy.stats import binom

from benchmarks.sharing import (
    EQUAL_SITES,
    collect_null_p_values,
    score_pooling,
    simulate_pooling,
)
from tests.calibration.test_false_positive_rates import LEVELS, N_TRIALS, RISK


@pytest.mark.slow
@pytest.mark.parametrize("name", EQUAL_SITES)
def test_p_values_from_shared_slopes_are_valid_for_equal_sites(name):
    p = pd.DataFrame(collect_null_p_values(EQUAL_SITES[name], seed) for seed in range(N_TRIALS))

    assert p.notna().all(axis=None)
    for level in LEVELS:
        assert (p <= level).sum().max() <= binom.isf(RISK, N_TRIALS, level)


@pytest.mark.slow
def test_pooled_and_refined_models_match_centralised_model():
    scores = score_pooling(simulate_pooling(loss=0.05, noise_fwhm_mm=10, seed=0))

    assert scores["r, pooled"] > scores["r, centralised"] - 0.05
    assert scores["mae, refined"] < scores[["mae, centralised", "mae, own"]].min()
