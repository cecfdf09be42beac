import shutil

import nibabel as nib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bids_wrapi.errors import DataError, NothingSelectedError, UserError
from bids_wrapi.simulation.fmri import compute_block_response
from bids_wrapi.spaces.registry import open_map
from tests.fmri_helpers import (
    edit_json,
    edit_table,
    find_file,
    fit_maps,
    list_glm_feature,
    write_tiny_study,
)
from tests.helpers import read_tsv


def edit_bold(bids, transform):
    path = find_file(bids, "bold.nii.gz")
    image = nib.load(path)
    nib.save(nib.Nifti1Image(transform(image.get_fdata()), image.affine, image.header), path)


def test_glm_recovers_planted_effects_with_the_slice_timing_reference(bids):
    maps, notes = fit_maps(bids)
    design = read_tsv(find_file(bids.parent / "out", "design.tsv"))
    onsets = read_tsv(find_file(bids, "events.tsv")).query("trial_type == 'face'")["onset"]

    face = maps[1, "face"]
    assert notes == []
    # The planted amplitude is uniform, and from 0.7 to 1.3% of the baseline.
    assert 0.7 < face[:20].min() <= face[:20].max() < 1.3
    assert np.abs(face[20:]).max() < 0.04
    # nilearn samples the HRF in steps of 40 ms, over which the response changes by about 0.01.
    expected = compute_block_response(onsets.to_numpy(), 1 + 2.0 * np.arange(60))
    assert_allclose(design["face"], expected, atol=0.02)


def test_glm_contrast_is_the_weighted_sum_of_conditions(bids):
    conditions, _ = fit_maps(bids)
    contrasts, _ = fit_maps(bids, contrast=("d:Face - house/2",))

    assert_allclose(
        contrasts[1, "d"], conditions[1, "face"] - conditions[1, "house"] / 2, atol=1e-6
    )


def test_glm_reuses_maps_until_an_input_changes(bids):
    before, _ = fit_maps(bids)
    path = list_glm_feature(bids)[1].maps[0].path
    modified = path.stat().st_mtime_ns
    fit_maps(bids)
    fit_maps(bids, hrf="glover")
    assert path.stat().st_mtime_ns == modified

    swap = {"trial_type": {"face": "house", "house": "face"}}
    edit_table(find_file(bids, "events.tsv"), lambda table: table.replace(swap))
    assert_allclose(fit_maps(bids)[0][1, "house"], before[1, "face"], atol=1e-6)


def test_glm_ignores_censored_values_and_drops_invalid_voxels(bids):
    expected = fit_maps(bids)[0][1, "face"]

    def damage(data):
        data[..., 0] = np.inf
        data[0, 0, 0, 9] = np.nan
        data[1, 0, 0] = 1000
        data[2, 0, 0] -= 999
        return data

    edit_bold(bids, damage)
    actual = fit_maps(bids)[0][1, "face"]
    assert_array_equal(actual[:3], 0)
    assert_allclose(actual[3:], expected[3:], atol=1e-6)


def test_glm_without_mask_excludes_background(bids):
    find_file(bids, "mask.nii.gz").unlink()
    edit_bold(bids, lambda data: data * np.array([1, 1, 0.08])[:, None])

    assert_array_equal(fit_maps(bids)[0][1, "face"] != 0, np.arange(60) < 40)


def test_glm_does_not_scale_centered_data(bids):
    percent = fit_maps(bids)[0][1, "face"]
    edit_bold(bids, lambda data: data - data[..., 2:].mean(axis=3, keepdims=True))
    maps, notes = fit_maps(bids)

    assert_allclose(maps[1, "face"][:20], 10 * percent[:20], rtol=0.05)
    assert "no baseline" in notes[0]


def test_glm_skips_missing_events_and_conditions(tmp_path):
    bids = write_tiny_study(tmp_path / "bids", n_runs=2)
    expected, _ = fit_maps(bids)
    path = find_file(bids, "events.tsv")
    path.write_text(path.read_text() + "n/a\t1\tface\n3\tn/a\tn/a\n")
    edit_table(
        find_file(bids, "events.tsv", run=2), lambda table: table[table.trial_type == "face"]
    )
    maps, notes = fit_maps(bids)

    assert list(maps) == [(1, "face"), (1, "house"), (2, "face")]
    assert_array_equal(maps[1, "face"], expected[1, "face"])
    assert "no map of house: sub-01_task-objects_run-2." in notes[-1]
    ((_, reason),) = list_glm_feature(bids, contrast=("d:face-house",))[1].excluded
    assert reason == "sub-01_task-objects_run-2 lacks a condition of every contrast"


def test_glm_writes_mean_over_runs(tmp_path):
    maps, _ = fit_maps(write_tiny_study(tmp_path / "bids", n_runs=2))
    (path,) = tmp_path.glob("out/sub-01/func/*objects_space-*Mean_contrast-face_*.nii.gz")

    assert_allclose(open_map(path)[1]()[0][0], (maps[1, "face"] + maps[2, "face"]) / 2)


@pytest.mark.parametrize(("n_moved", "is_excluded"), [(11, False), (12, True)])
def test_glm_excludes_run_above_a_fifth_of_censored_volumes(bids, n_moved, is_excluded):
    displacement = np.where(np.arange(60) >= 60 - n_moved, 0.91, 0.89)
    path = find_file(bids, "timeseries.tsv")
    edit_table(path, lambda table: table.assign(framewise_displacement=displacement))
    if is_excluded:
        with pytest.raises(NothingSelectedError, match=r"high motion: 20\.7%"):
            list_glm_feature(bids)
    assert list_glm_feature(bids, censor_fd=0.0 if is_excluded else None)[1].maps


@pytest.mark.parametrize(
    ("ending", "transform", "message"),
    [
        ("events.tsv", lambda t: t.assign(onset=t.onset + 45), "past the end of the run"),
        ("events.tsv", lambda t: t.assign(duration=10_000), "durations in seconds"),
        ("events.tsv", lambda t: t.assign(onset="soon"), "line 2: onset is 'soon'"),
        ("events.tsv", lambda t: t.drop(columns="duration"), "no column named duration"),
        (
            "events.tsv",
            lambda t: t[:2].assign(onset=6, trial_type=[*"ab"]),
            "singular: the .* a, b",
        ),
        ("timeseries.tsv", lambda t: t[2:], "58 rows, but .* 60 volumes"),
    ],
)
def test_glm_error_names_table_and_cause(bids, ending, transform, message):
    path = find_file(bids, ending)
    edit_table(path, transform)
    with pytest.raises(DataError, match=message) as error:
        list_glm_feature(bids)
    assert str(path) in str(error.value)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"RepetitionTime": 2000}, "not milliseconds"),
        ({"RepetitionTime": "2"}, "number of seconds"),
        ({"RepetitionTime": 2.5}, r"2\.5 s, but the header .* gives 2 s"),
        ({"SliceTiming": [0, 2.4]}, r"SliceTiming .* reaches 2\.4 s"),
        ({"StartTime": 1000}, "slice-timing reference"),
    ],
)
def test_glm_error_names_sidecar_with_wrong_timing(bids, metadata, message):
    path = find_file(bids, "bold.json")
    edit_json(path, **metadata)
    with pytest.raises(DataError, match=message) as error:
        list_glm_feature(bids)
    assert str(path) in str(error.value)


def test_glm_rejects_truncated_bold(bids):
    path = find_file(bids, "bold.nii.gz")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(DataError, match=r"bold\.nii\.gz is damaged"):
        fit_maps(bids)


def test_glm_rejects_copied_run(tmp_path):
    bids = write_tiny_study(tmp_path / "bids", n_runs=2)
    shutil.copy(find_file(bids, "bold.nii.gz"), find_file(bids, "bold.nii.gz", run=2))
    with pytest.raises(DataError, match="hold the same run"):
        list_glm_feature(bids)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contrast": ("d:face-huose",)}, "Did you mean 'house'"),
        ({"denoise": ("global",)}, "no column global_signal"),
        ({"drift": "none", "high_pass": 0.01}, "cutoff of --drift cosine"),
    ],
)
def test_glm_rejects_invalid_options(bids, options, message):
    with pytest.raises(UserError, match=message):
        list_glm_feature(bids, **options)


def test_glm_does_not_read_unselected_subject(tmp_path):
    bids = write_tiny_study(tmp_path / "bids", n_subjects=2)
    find_file(bids, "events.tsv", subject=2).unlink()

    assert len(list_glm_feature(bids, participant_label=("1",))[1].maps) == 2
    with pytest.raises(UserError, match=r"No events\.tsv applies to .*sub-02"):
        list_glm_feature(bids)


@pytest.mark.parametrize("is_cifti", [False, True])
def test_glm_of_surface_equals_that_of_volume(bids, is_cifti):
    expected = fit_maps(bids)[0][1, "face"]
    path = find_file(bids, "bold.nii.gz")
    series = nib.load(path).get_fdata(dtype="f4").reshape(60, -1, order="F").T
    prefix = str(path).partition("_space")[0]
    if is_cifti:
        sides = ("CortexLeft", "CortexRight")
        left, right = (nib.cifti2.BrainModelAxis.from_surface(range(30), 30, s) for s in sides)
        image = nib.Cifti2Image(series, (nib.cifti2.SeriesAxis(0, 2.0, 60), left + right))
        image.to_filename(f"{prefix}_space-fsLR_den-91k_bold.dtseries.nii")
    else:
        for side, part in zip("LR", np.hsplit(series, 2), strict=True):
            image = nib.GiftiImage(darrays=list(map(nib.gifti.GiftiDataArray, part)))
            image.to_filename(f"{prefix}_hemi-{side}_space-fsaverage_bold.func.gii")

    source, feature = list_glm_feature(bids)
    source.run_participant({"glm": feature.maps})
    (actual,), space = open_map(feature.maps[0].path)[1]()

    assert space.is_cifti == is_cifti
    assert_allclose(actual, expected, atol=1e-6)


def test_glm_detects_long_repetition_time_without_a_header_value(bids):
    path = find_file(bids, "bold.nii.gz")
    image = nib.load(path)
    nib.save(nib.Nifti1Image(image.get_fdata(), image.affine), path)
    sidecar = find_file(bids, "bold.json")
    assert fit_maps(bids)[1] == []

    edit_json(sidecar, RepetitionTime=2.5)
    assert "check that RepetitionTime" in fit_maps(bids)[1][0]
    edit_json(sidecar, RepetitionTime=4)
    with pytest.raises(DataError, match=r"bold\.json gives a RepetitionTime of 4 s"):
        list_glm_feature(bids)
    edit_json(sidecar, SliceTiming=[0, 1, 2, 3])
    assert fit_maps(bids)[1] == []
