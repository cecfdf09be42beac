import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.half_samples import draw_half_samples
from bids_wrapi.simulation.study import AGING_REGIONS, Site, Study, simulate
from tests.analyses.helpers import ANATOMY, REGIONS, analyze_regions, fit_peer_svm
from tests.helpers import read_json, read_tsv


def test_positive_share_and_expected_rank_match_scikit_learn(patients):
    maps, labels, model, regions = patients
    weights, _ = fit_peer_svm(maps, labels)
    regions = regions.iloc[np.unique(REGIONS)]
    assert_allclose(regions["positive_share"], pd.Series(weights > 0).groupby(REGIONS).mean())

    trains = [fold.train for fold in model.plan.folds]
    by_fold = pd.DataFrame([abs(fit_peer_svm(maps[rows], labels[rows])[0]) for rows in trains]).T
    ranks = by_fold.groupby(REGIONS).mean().rank(ascending=False)
    assert_allclose(regions["expected_rank"], ranks.mean(axis=1))


def test_rank_intervals_are_narrow_only_with_strong_effect():
    strong, none = (
        analyze_regions(simulate(Study((Site("A", 60),), loss=loss), ANATOMY, 0), cv="kfold:3")[1]
        for loss in (0.15, 0)
    )
    planted = strong.loc[list(AGING_REGIONS)]
    assert planted["top_ten_share"].sum() > 9
    assert planted["z_rank_high"].median() < 15
    assert (none["z_rank_high"] - none["z_rank_low"]).min() > 20
    assert none["top_ten_share"].sum() == pytest.approx(10)


def test_draw_half_samples_keeps_families_together_and_stratifies():
    rows = np.arange(48)
    design = Design(1.0 * (rows // 4 % 3 == 0), 2, rows, rows // 2, rows // 24)
    half_samples = draw_half_samples(design, 21, np.random.default_rng(0))
    assert len({tuple(half) for half in half_samples}) == 21
    for half in half_samples:
        assert set(np.bincount(design.groups[half])) == {0, 2}
        assert (
            pd.crosstab(design.sites[half], design.target[half]).to_numpy().tolist() == [[8, 4]] * 2
        )


@pytest.mark.parametrize(
    "options",
    ["--target age --harmonize combat --site site --smoothing 0 12", "--target site --machine mkl"],
)
def test_write_regions_agrees_with_maps_and_rankings(consortium, run, out, options):
    more = ("--confounds", "sex", "--cv", "kfold:3", "--localize", "scores", "--name", "x")
    run(consortium, *options.split(), *more, "--atlas", "brodmann", report=True)
    directory = out / "group/x"
    regions = read_tsv(directory / "atlas-Brodmann_desc-all_regions.tsv").set_index("index")
    record = read_json(directory / "provenance.json")["features"]["gm"]
    mask, atlas = (nib.load(out / path).get_fdata() for path in record["files"].values())
    labels = atlas[mask > 0].astype(int)
    assert record["atlas_coverage"]["Brodmann"] == pytest.approx(np.mean(labels > 0))

    def read_maps(pattern):
        return np.array([nib.load(path).get_fdata()[mask > 0] for path in directory.glob(pattern)])

    assert_allclose(
        read_maps("atlas*all_stat-z_*.gz")[0], regions["z"][labels].fillna(0), atol=1e-5
    )
    assert_allclose(
        read_maps("atlas*all_stat-score_*.gz")[0], regions["cv_score"][labels], atol=1e-5
    )
    t = pd.Series(np.abs(read_maps("*all_stat-t_*.gz")).mean(axis=0)).groupby(labels).mean()
    assert_allclose(regions["mean_abs_t"][t.index], t, rtol=1e-5)
    significant = (read_maps("*all_stat-logpfwe_*.gz") > 1.3).any(axis=0)
    assert regions["n_significant"].sum() == significant.sum() > 0

    top = read_tsv(directory / "atlas-Brodmann_desc-all_top.tsv")
    labeled = regions.drop(0).dropna(subset="mean_abs_t")
    assert list(top["by_univariate"]) == list(labeled.sort_values("t_rank")["name"][:10])
    pair = read_tsv(directory / "atlas-Brodmann_desc-all_rankings.tsv").iloc[-1]
    assert (pair["ranking_a"], pair["ranking_b"]) == ("pattern", "univariate")
    tau = stats.kendalltau(labeled["pattern"], labeled["mean_abs_t"])[0]
    assert pair["distance"] == pytest.approx((1 - tau) / 2)
    assert pair["n_shared_top"] == len(set(top["by_pattern"]) & set(top["by_univariate"]))
