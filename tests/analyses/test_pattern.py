import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from bids_wrapi.simulation.study import Site, Study, simulate
from tests.analyses.helpers import ANATOMY, NAMES, REGIONS, analyze_regions, fit_peer_svm


def test_pattern_matches_covariance_with_scikit_learn_decisions(patients):
    maps, labels, model, regions = patients
    _, decide = fit_peer_svm(maps, labels)
    expected = (maps - maps.mean(axis=0)).T @ decide(maps) / 23
    assert_allclose(model.maps["gm", "pattern"][0], expected, atol=1e-4 * np.abs(expected).max())
    means = pd.Series(abs(expected)).groupby(REGIONS).mean()
    assert_allclose(regions["pattern"].iloc[means.index], means, rtol=1e-3)


def test_pattern_is_small_in_suppressor_region_with_large_weight():
    simulated = simulate(Study((Site("A", 200, regions=("Insula_L",)),), loss=0.3), ANATOMY, 0)
    shared = 0.3 * np.random.default_rng(1).normal(size=(200, 1))
    simulated.maps[:] += (
        shared * ANATOMY.gray_matter * ANATOMY.get_region_mask(("Insula_L", "Insula_R"))
    )

    model, regions = analyze_regions(simulated, cv="kfold:3")

    nw = pd.Series(model.regions["gm", "AAL"].nw[0], NAMES).sort_values(ascending=False)
    assert set(nw.index[:2]) == {"Insula_L", "Insula_R"}
    assert nw["Insula_R"] > 3 * nw.iloc[2]
    assert regions["pattern"]["Insula_R"] < 0.2 * regions["pattern"]["Insula_L"]
    assert (
        regions["p_information_fwe"]["Insula_L"] <= 0.05 < regions["p_information_fwe"]["Insula_R"]
    )
