"""The API gives the same results and errors as the command."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from bids_wrapi import api
from tests.helpers import edit_participants, get_map_path, read_directory, read_tsv

FAST_OPTIONS = {"n_permutations": 19, "no_report": True, "nprocs": 1}


def test_analyse_writes_same_files_as_command(study, out, run, tmp_path):
    edit_participants(study, lambda t: t.assign(site=t["site"].map({"A": "NA", "B": "=007"})))
    run(study, "--target", "diagnosis", "--site", "site", "--atlas", "aal", "brodmann")
    options = {"target": "diagnosis", "site": "site", "atlas": ("aal", "brodmann"), "mask": None}
    results = api.analyse(str(study), tmp_path / "api", **options, **FAST_OPTIONS)

    assert read_directory(results.folder) == read_directory(out / "group/diagnosis")
    assert results.models == ["all", "site007", "siteNA"]
    assert set(results.predictions()["site"]) == {"NA", "=007"}
    assert results.metrics(model="site NA")["metric"][0] == "auc"
    assert len(results.regions(atlas="aal", feature="gm")) == 117
    assert results.image().shape == results.image("z", atlas="Brodmann").shape
    a, b = (results.regions(model=model, atlas="aal") for model in results.models[1:])
    distances = results.comparisons(atlas="aal").iloc[0]
    assert api.ranking_distance(a, b) == pytest.approx(distances["distance"], abs=1e-9)
    assert api.ranking_distance(a, b, by="z") == pytest.approx(distances["distance_z"], abs=1e-9)
    with pytest.raises(api.UserError, match=r"2 files of regions(.|\n)*atlas-Brodmann"):
        results.regions()
    with pytest.raises(api.UserError, match="group/diagnosis"):
        api.read_analysis(out)


def test_analyse_images_matches_dataset_in_any_row_order(study, images, out):
    expected = api.analyse(study, out, target="age", name="dataset", **FAST_OPTIONS)
    table, order = read_tsv(study / "participants.tsv"), np.random.default_rng(0).permutation(24)
    mixed = [images[i] if i % 2 else get_map_path(study, i + 1) for i in order]
    table = table.iloc[order].set_index("participant_id")
    table = table.assign(volume=1.5, Path="x", space=range(24), condition=table["diagnosis"])
    actual = api.analyse_images(iter(mixed), table, out, tissue=True, target="age", **FAST_OPTIONS)
    rows = actual.predictions()["table_row"]
    assert_array_equal(table["age"].iloc[rows], actual.predictions()["target"])
    assert_array_equal(actual.predictions()["prediction"], expected.predictions()["prediction"])
    assert_array_equal(actual.image().get_fdata(), expected.image().get_fdata())

    new = nib.Nifti1Image(0.99 * images[0].get_fdata(), images[0].affine)  # not a training map
    applied = api.analyse_images([new], pd.DataFrame({"subject": ["new"]}), out, apply=actual)
    weights = actual.image()
    intercept = pd.read_json(weights.get_filename().replace(".nii.gz", ".json"), typ="series")
    output = np.vdot(weights.get_fdata(), new.get_fdata()) + intercept["Intercept"]
    assert applied.predictions()["prediction"][0] == pytest.approx(output, abs=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda images, table: (images[1:], table), "24 rows"),
        (lambda images, table: (images, table[["age"]]), "no column participant_id"),
        (
            lambda images, table: ([item.get_fdata() for item in images], table),
            "ndarray is not an image",
        ),
        (lambda images, table: (images, table.drop(columns="age")), "names 'age'"),
    ],
)
def test_analyse_images_reports_invalid_input(study, images, out, change, message):
    with pytest.raises(api.UserError, match=message):
        api.analyse_images(*change(images, read_tsv(study / "participants.tsv")), out, target="age")
