import numpy as np
import pandas as pd
import pytest
from nilearn.mass_univariate import permuted_ols
from numpy.testing import assert_allclose

from bids_wrapi.analyses.univariate import Univariate
from bids_wrapi.config.values import ConfoundSpec
from bids_wrapi.simulation.study import Site, Study, simulate
from tests.analyses.helpers import ANATOMY, REGIONS, analyze_regions


def test_region_p_values_match_kernel_permutation_test(patients):
    maps, labels, _, regions = patients
    rng, centered = np.random.default_rng(0), labels - labels.mean()
    targets = np.array([centered, *(rng.permutation(centered) for _ in range(4000))])
    expected = []
    present = np.unique(REGIONS)
    for region in present:
        values = maps[:, region == REGIONS]
        statistic = np.einsum("pi,ij,pj->p", targets, values @ values.T, targets, optimize=True)
        expected.append(np.mean(statistic >= statistic[0]))
    # 99 permutations give p to within 0.05.
    assert np.abs(regions["p_information"].iloc[present] - expected).max() < 0.2


@pytest.mark.parametrize("design", ["sites and a confound", "conditions", "sessions"])
def test_compute_t_map_matches_nilearn(design):
    study = {
        "sites and a confound": Study((Site("A", 16, scanner=0.1), Site("B", 14)), "age", 0.1),
        "conditions": Study((Site("A", 14),), "contrast", 0.1, contrasts=("x", "y")),
        "sessions": Study((Site("A", 20),), "age", 0.1, n_sessions=2),
    }[design]
    simulated = simulate(study, ANATOMY, 0)
    table, maps, covariates, options = simulated.table, simulated.maps.astype(float), None, {}
    tested = table[["age"]].to_numpy()
    if design == "conditions":
        maps, tested = maps[::2] - maps[1::2], np.ones((14, 1))
    elif design == "sessions":
        maps, tested = ((rows[::2] + rows[1::2]) / 2 for rows in (maps, tested))
    else:
        options = {"site": "site", "confounds": (ConfoundSpec("diagnosis"),)}
        covariates = pd.get_dummies(table[["site", "diagnosis"]], drop_first=True).to_numpy(float)
    peer = permuted_ols(tested, maps, covariates, n_perm=2000, random_state=0)

    options |= {"localize": ("none", "univariate"), "n_permutations": 2000, "cv": "kfold:2"}
    model, _ = analyze_regions(simulated, machine="ridge", **options)
    t_map = model.get_analysis(Univariate).t_maps["gm"]

    assert_allclose(t_map.t, peer["t"], rtol=1e-5, atol=1e-5)
    # Four standard errors of the difference between two sets of 2,000 permutations.
    assert np.abs(t_map.p_fwe - 10 ** -peer["logp_max_t"]).max() < 0.065
    assert t_map.p_fwe.min() < 0.01
