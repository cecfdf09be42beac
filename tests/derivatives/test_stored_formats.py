"""Files written by a released version open and give their stored numbers."""

from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from bids_wrapi.api import read_analysis
from tests.helpers import read_tsv

RELEASE = Path(__file__).parents[1] / "data" / "acd0f77"
MODEL_NAMES = sorted(path.name for path in (RELEASE / "models").iterdir())
SUMMARIES = [RELEASE / "summaries" / f"{site}.json" for site in "AB"]


def assert_stored_columns_equal(actual, stored):
    """Later versions may add columns. Weights and maps are stored in single precision."""
    assert_frame_equal(actual[stored.columns], stored, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_saved_model_gives_stored_predictions(name, run, out):
    model_directory = RELEASE / "models" / name
    stored = read_tsv(model_directory / "desc-applied_predictions.tsv")
    bids_dir = RELEASE / ("shoot" if name == "momentum" else "study")

    run(bids_dir, "--apply", model_directory, "--participant-label", *stored["participant_id"])

    actual = read_tsv(out / f"group/applied_{name}/desc-applied_predictions.tsv")
    assert_stored_columns_equal(actual, stored)


def test_summaries_give_stored_comparison(compare):
    _, directory = compare(*SUMMARIES)

    actual, stored = (
        read_tsv(path / "atlas-AAL_comparisons.tsv") for path in (directory, RELEASE / "summaries")
    )
    assert_stored_columns_equal(actual, stored)


def test_stored_summary_compares_with_new_summary(run, out, compare):
    options = ("--feature", "x:suffix=statmap", "--target", "age", "--name", "C")
    run(RELEASE / "study", *options)

    _, directory = compare(SUMMARIES[0], out / "group/C/desc-all_summary.json")

    (pair,) = read_tsv(directory / "atlas-AAL_comparisons.tsv").itertuples()
    assert (pair.model_a, pair.model_b) == ("A", "C")
    assert 0 < pair.distance < 1
    assert 0 < pair.p_similar_z <= 1


def test_read_analysis_opens_every_stored_table():
    results = read_analysis(RELEASE / "analysis")

    assert results.models == ["all", "siteA", "siteB"]
    for suffix in ("metrics", "predictions", "regions"):
        (path,) = (RELEASE / "analysis").glob(f"*desc-siteA_{suffix}.tsv")
        assert_frame_equal(results.table(suffix, model="siteA"), read_tsv(path), check_dtype=False)
    assert len(results.comparisons()) == 1


def test_stored_settings_rerun_to_stored_results(run, out):
    run(RELEASE / "study", "--config", RELEASE / "analysis/settings.toml")

    actual, stored = read_analysis(out / "group/table"), read_analysis(RELEASE / "analysis")
    for suffix in ("predictions", "regions", "comparisons"):
        assert_stored_columns_equal(actual.table(suffix), stored.table(suffix))
    actual_scores, stored_scores = (
        results.metrics().set_index("metric")[["value", "chance", "p"]]
        for results in (actual, stored)
    )
    assert_stored_columns_equal(actual_scores.loc[stored_scores.index], stored_scores)
