"""Simulated studies for the regional scores and tests, shared with the tests."""

from dataclasses import replace

import numpy as np

from benchmarks.consortium import make_confounded
from benchmarks.scenarios import Scenario, compute_planted_share
from bids_wrapi.analyses.regions import Regions
from bids_wrapi.analyses.univariate import Univariate
from bids_wrapi.analyses.weights import Weights
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.study import AGING_REGIONS, Site, Study

_UNEVEN = (Site("A", 60, regional_noise=0.5),)
_OPTIONS = {"cv": "kfold:3", "site": None}

# The noise of a region is its site's times a factor whose logarithm has the spread 0.5.
UNEVEN_NOISE = {
    f"{strength}, {driver}": Scenario(Study(_UNEVEN, driver, loss * factor), _OPTIONS)
    for strength, factor in (("weak", 1), ("strong", 2.5))
    for driver, loss in (("diagnosis", 0.04), ("age", 0.027))
}

_TWO = (Site("A", 20, regional_noise=0.5, scanner=0.1), Site("B", 16, ages=(70, 86), scanner=0.1))
SIGNAL_ELSEWHERE = {
    "two sites, diagnosis": Scenario(Study(_TWO, "diagnosis", 0.1), {"cv": "kfold:3"}),
    "two sessions, age": Scenario(Study(_TWO, "age", 0.07, n_sessions=2), {"cv": "kfold:3"}),
    "conditions": Scenario(Study(_TWO, "contrast", 0.06, contrasts=("x", "y")), {"cv": "kfold:3"}),
    "confounds, numbers": make_confounded(Study(_TWO), "score", effect=0.05, voxel_mm=12),
    "confounds, classes": make_confounded(Study(_TWO), "status", effect=0.05, voxel_mm=12),
}


def compare_rankings(scenario, seed):
    """Return the share of planted regions among the best, by z and by weight."""
    pooled = scenario.run(seed)
    return {
        "by z_rank": compute_planted_share(pooled, scenario, "z"),
        "by rank": compute_planted_share(pooled, scenario, "nw"),
    }


def detect_planted_regions(scenario, seed):
    """Return the rejections of the regional and voxel tests, with and without signal."""
    anatomy = load_anatomy(scenario.voxel_mm)

    def compute_p_values(scenario):
        localize = "none", "information", "univariate"
        model = scenario.run(seed, (Weights, Regions, Univariate), localize=localize)
        t_map = model.get_analysis(Univariate).t_maps["gm"]
        return model.region_columns["gm", "AAL"], t_map.p_fwe[0]

    regions, voxels = compute_p_values(scenario)
    is_planted = np.isin([*anatomy.atlas.names.values(), ""], AGING_REGIONS)
    is_significant = regions["p_information_fwe"] <= 0.05
    null = replace(scenario, study=replace(scenario.study, loss=0))
    null_regions, null_voxels = compute_p_values(
        replace(null, effect=0) if hasattr(null, "effect") else null
    )
    return {
        "planted regions found": is_significant[is_planted].mean(),
        "any other region": is_significant[~is_planted].any(),
        "any other voxel": (voxels[~anatomy.get_region_mask(AGING_REGIONS)] <= 0.05).any(),
        "no signal: any region": (null_regions["p_information_fwe"] <= 0.05).any(),
        "any voxel": (null_voxels <= 0.05).any(),
        "any p_z_fwe": (null_regions["p_z_fwe"] <= 0.05).any(),
    }
