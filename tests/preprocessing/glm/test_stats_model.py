import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

from bids_wrapi.errors import DataError
from bids_wrapi.simulation.fmri import compute_block_response
from tests.fmri_helpers import edit_table, find_file, fit_maps
from tests.helpers import read_tsv

FRAME_TIMES = 1 + 2.0 * np.arange(60)
FACTOR = {"Name": "Factor", "Input": ["trial_type"]}
CONVOLVE = {"Name": "Convolve", "Input": ["trial_type.*"], "Model": "glover", "Derivative": True}
CONDITIONS = ["trial_type.face", "trial_type.house"]


def write_model(bids, instructions=(FACTOR, CONVOLVE), model=None, **node):
    columns = [*CONDITIONS, "trans_?", "rot_*", "non_steady_state*", 1]
    node = {
        "Level": "Run",
        "Name": "run",
        "Transformations": {"Transformer": "pybids-transforms-v1", "Instructions": instructions},
        "Model": {"Type": "glm", "X": columns, "Options": {"HighPassFilterCutoffHz": 0.02}}
        | (model or {}),
        **node,
    }
    path = bids / "model-a_smdl.json"
    path.write_text(
        json.dumps({"Input": {"task": "objects"}, "Nodes": [node, {"Level": "Dataset"}]})
    )
    return path


def test_stats_model_equals_the_same_options(bids):
    options = {"hrf": "glover+derivative", "denoise": ("motion",), "high_pass": 0.02}
    expected, _ = fit_maps(bids, **options)
    contrast = {"Name": "d", "ConditionList": CONDITIONS, "Weights": [1, "-1/2"], "Test": "t"}
    omnibus = {"Name": "any", "ConditionList": CONDITIONS, "Weights": [[1, 0], [0, 1]], "Test": "F"}
    dummy = {"Contrasts": CONDITIONS[:1], "Test": "t"}
    path = write_model(bids, Contrasts=[contrast, omnibus], DummyContrasts=dummy)
    maps, notes = fit_maps(bids, stats_model=path)

    assert set(maps) == {(1, "face"), (1, "d")}
    assert_allclose(maps[1, "face"], expected[1, "face"], atol=1e-6)
    assert_allclose(maps[1, "d"], expected[1, "face"] - expected[1, "house"] / 2, atol=1e-6)
    assert "the F contrast any" in notes[0]


def test_stats_model_factors_trial_type_implicitly(bids):
    expected, _ = fit_maps(bids, denoise=("motion",), high_pass=0.02)
    path = write_model(bids, [], {"HRF": {"Variables": CONDITIONS, "Model": "spm"}})

    assert_allclose(fit_maps(bids, stats_model=path)[0][1, "face"], expected[1, "face"], atol=1e-6)


def test_stats_model_transforms_events_and_confounds(bids):
    path = find_file(bids, "events.tsv")
    edit_table(
        path, lambda t: t.assign(Code=1 + (t.trial_type == "house"), rt=[1, 2, 3, 5, 4, None])
    )
    instructions = [
        {"Name": "Factor", "Input": ["Code"]},
        {"Name": "Rename", "Input": ["Code.1"], "Output": ["face"]},
        {"Name": "Demean", "Input": ["rt"]},
        {"Name": "Threshold", "Input": ["trans_x"], "Output": ["moved"], "Binarize": True},
    ]
    names = ["face", "Code.2", "rt"]
    model = {"X": [*names, "trans_*", "moved"], "HRF": {"Variables": names, "Model": "spm"}}
    maps, _ = fit_maps(bids, stats_model=write_model(bids, instructions, model))
    design = read_tsv(find_file(bids.parent / "out", "design.tsv"))
    events = read_tsv(path)
    responses = np.array([compute_block_response([onset], FRAME_TIMES) for onset in events.onset])
    motion = read_tsv(find_file(bids, "timeseries.tsv"))["trans_x"]

    assert {name for _, name in maps} == set(names)
    # nilearn samples the HRF in steps of 40 ms, over which the response changes by about 0.01.
    assert_allclose(design["face"], (events.Code == 1) @ responses, atol=0.02)
    assert_allclose(design["rt"] / 2, (events.rt - 3).fillna(0) / 2 @ responses, atol=0.02)
    assert_allclose(design["moved"], motion > 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Level": "Subject"}, "0 Nodes with the Level Run"),
        ({"model": {"Formula": "1 + a"}}, "Formula is not supported"),
        ({"model": {"X": "face"}}, r"Model\.X"),
        ({"model": {"X": [*CONDITIONS, "trans_w"]}}, "'trans_w', which no run"),
        ({"model": {"X": ["trial_type"]}, "instructions": []}, "needs the instruction Factor"),
        ({"instructions": [FACTOR, CONVOLVE | {"Model": "fir"}]}, "HRF 'fir"),
        ({"instructions": [FACTOR | {"Name": "Explode"}]}, r"instruction 1 \(Explode\)"),
        ({"instructions": [FACTOR, CONVOLVE, {"Name": "Scale", "Input": "trial_*"}]}, "after Conv"),
    ],
)
def test_stats_model_error_names_file_and_cause(bids, changes, message):
    path = write_model(bids, **changes)
    with pytest.raises(DataError, match=message) as error:
        fit_maps(bids, stats_model=path)
    assert str(path) in str(error.value)
