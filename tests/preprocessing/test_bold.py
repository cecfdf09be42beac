import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.dataset.inheritance import InheritanceResolver
from bids_wrapi.preprocessing.bold import BoldRun, find_bold_run, load_denoising


def test_find_bold_run_follows_inheritance(tmp_path):
    raw = "sub-01/ses-1/func/sub-01_ses-1_task-a"
    derived = f"derivatives/fmriprep/{raw}_run-1"
    files = {
        "task-a_bold.json": {"RepetitionTime": 1, "TaskName": "a"},
        "task-b_bold.json": {"TaskName": "b"},
        "sub-01/sub-01_task-a_bold.json": {"RepetitionTime": 2},
        f"{raw}_run-02_bold.json": {"RepetitionTime": 3},
        f"{derived}_space-T1w_desc-preproc_bold.json": {"StartTime": 0.9, "RepetitionTime": 4},
        "task-a_events.tsv": "",
        f"{raw}_run-01_events.tsv": "",
        f"{raw}_run-02_events.tsv": "",
        f"{derived}_desc-confounds_timeseries.tsv": "",
        f"{derived}_desc-brain_mask.nii.gz": "",
        f"{derived}_space-MNI_res-1_desc-brain_mask.nii.gz": "",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(json.dumps(content))

    path = tmp_path / f"{derived}_space-MNI_res-2_desc-preproc_bold.nii.gz"
    run = find_bold_run(path, InheritanceResolver(tmp_path))

    assert run.metadata == {"RepetitionTime": 2, "TaskName": "a", "StartTime": 0.9}
    assert run.events_path == tmp_path / f"{raw}_run-01_events.tsv"
    assert run.confounds_path == tmp_path / f"{derived}_desc-confounds_timeseries.tsv"
    assert run.mask_path is None


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, 0),
        ({"SliceTimingCorrected": True}, 1),
        ({"SliceTiming": [0, 1.5, 0.5]}, 0.75),
        ({"SliceTiming": [0, 1.5], "SliceTimingCorrected": True, "StartTime": 0}, 0),
    ],
)
def test_get_start_time_returns_slice_timing_reference(metadata, expected):
    assert BoldRun(Path(), metadata, {}, None, None, None).get_start_time(2.0) == expected


def test_load_denoising_computes_displacement_and_fills_missing_values(tmp_path):
    path = tmp_path / "confounds.tsv"
    rows = [
        "trans_x trans_y trans_z rot_x rot_y rot_z csf white_matter non_steady_state_outlier00",
        "0 0 0 0 0 0 90 n/a 1",
        "0.1 0 0 0 0 0 2 n/a 0",
        "0.1 0.5 0 0 0 0.01 n/a n/a 0",
        "0.4 0.5 0 0 0 0.01 4 n/a 0",
    ]
    path.write_text("\n".join(rows).replace(" ", "\t"))
    run = BoldRun(Path(), {}, {}, path, None, None)
    denoising = load_denoising(run, 4)
    expanded = load_denoising(run, 4, ["motion24"]).regressors

    assert_allclose(denoising.displacement, [np.nan, 0.1, 1.0, 0.3])
    assert denoising.is_censored.tolist() == [True, False, True, False]
    assert denoising.regressors.iloc[:, 6:].to_dict("list") == {"csf": [90, 2, 3, 4]}
    assert expanded.shape == (4, 24)
    assert_allclose(expanded["trans_x_derivative1_power2"][1:], [0.01, 0, 0.09])
