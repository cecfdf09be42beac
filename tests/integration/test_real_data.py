"""Against values that other tools gave on public data, in the directory BIDS_WRAPI_DATA."""

import os
from pathlib import Path

import numpy as np
import pytest

from benchmarks.kernels import load_abide_site
from tests.estimator_helpers import make_estimator
from tests.helpers import read_json, read_tsv
from tests.model_selection.test_cross_validation import cross_validate_features

DATA = Path(os.environ.get("BIDS_WRAPI_DATA", ""))
pytestmark = pytest.mark.skipif("BIDS_WRAPI_DATA" not in os.environ, reason="no BIDS_WRAPI_DATA")


def test_group_matches_reference_values_for_heat_against_warmth(run, out):
    options = "--feature con:suffix=statmap --target contrast --classes heat warmth --compare half"
    run(DATA / "pain", *options.split(), "--n-permutations", 1000)
    directory = out / "group/contrast"

    assert read_json(directory / "provenance.json")["features"]["con"]["n_voxels"] == 217_987
    metrics = read_tsv(directory / "desc-all_metrics.tsv").set_index("metric")
    assert list(metrics.loc["balanced_accuracy", ["value", "p"]]) == pytest.approx(
        [92 / 118, 1 / 1001]
    )
    regions = read_tsv(directory / "atlas-AAL_desc-all_regions.tsv").set_index("name")
    expected = {"Vermis_8": 2.85, "Cerebelum_8_L": 2.73, "Vermis_9": 2.09, "Insula_R": 1.94}
    assert regions["percent"].nlargest(4).round(2).to_dict() == expected
    # A z near 4 has a standard error of 0.1 over 1,000 permutations.
    assert regions["z"].nlargest(3).to_dict() == pytest.approx(
        {"Insula_R": 4.2, "Putamen_R": 3.9, "Insula_L": 3.9}, abs=0.3
    )
    assert list(read_tsv(directory / "atlas-AAL_comparisons.tsv")["verdict"]) == ["similar"]


@pytest.mark.parametrize(
    ("site", "r", "mse"),
    [("NYU", 0.55, 26.4), ("UCLA_1", 0.10, 7.35), ("UM_1", 0.47, 6.42), ("USM", 0.32, 67.0)],
)
def test_rvm_matches_fastrvm_for_age_from_connectomes(site, r, mse):
    edges, age = load_abide_site(DATA, site)
    predicted = cross_validate_features(make_estimator("rvm", 0), [edges], age, 0).predictions[0]
    assert np.corrcoef(predicted, age)[0, 1] == pytest.approx(r, abs=0.005)
    assert np.mean((predicted - age) ** 2) == pytest.approx(mse, rel=0.002)
