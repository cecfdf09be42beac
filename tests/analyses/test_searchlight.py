from itertools import combinations

import nibabel as nib
import numpy as np
import pytest

from bids_wrapi.simulation.study import AGING_REGIONS
from tests.helpers import read_json, read_tsv


def test_searchlight_finds_planted_regions_and_is_compared_with_the_weights(study, run, out):
    options = ("--target", "diagnosis", "--cv", "kfold:4", "--localize", "none", "searchlight")

    log = run(study, *options, report=True)

    results = out / "group/diagnosis"
    assert "The searchlight finds" in log
    assert "Kriegeskorte et al. 2006" in (results / "report.html").read_text()
    assert read_json(results / "desc-all_stat-searchlight_statmap.json")["Radius"] == 10
    regions = read_tsv(results / "atlas-AAL_desc-all_regions.tsv")
    assert regions.nsmallest(4, "searchlight_rank")["name"].isin(AGING_REGIONS).sum() >= 3
    logp = nib.load(results / "desc-all_stat-searchlightlogpfwe_statmap.nii.gz").get_fdata()
    assert np.count_nonzero(logp > 1.3) == regions["n_searchlight_significant"].sum() > 0
    scores = regions[regions["name"] != "others"][["searchlight", "nw"]].dropna().to_numpy()
    expected = np.mean([np.prod(a - b) < 0 for a, b in combinations(scores, 2)])
    distances = read_tsv(results / "atlas-AAL_desc-all_searchlight.tsv").set_index("ranking")
    # Regions whose mean AUC is equal may differ by rounding, and tie in the file.
    assert distances.loc["weight", "distance"] == pytest.approx(expected, abs=1e-3)
    rankings = read_tsv(results / "atlas-AAL_desc-all_rankings.tsv")
    by_pair = rankings.set_index(["ranking_a", "ranking_b"])["distance"]
    assert by_pair["weight", "searchlight"] == distances.loc["weight", "distance"]


def test_searchlight_radius_needs_the_searchlight(study, run):
    assert "needs --localize" in run(study, "--target", "age", "--searchlight-radius", 20, code=64)
