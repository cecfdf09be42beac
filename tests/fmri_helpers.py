"""Tiny fMRIPrep trees, and null studies of first-level effects."""

import json

import numpy as np
import pandas as pd

from bids_wrapi.config import Settings
from bids_wrapi.preprocessing.glm.design import build_run_design
from bids_wrapi.preprocessing.glm.events import EventRegressor
from bids_wrapi.preprocessing.glm.specification import build_specification
from bids_wrapi.simulation.anatomy import Anatomy
from bids_wrapi.simulation.fmri import TaskStudy, write_task_study
from bids_wrapi.spaces.atlas import Atlas
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.volume import VolumeSpace
from bids_wrapi.workflows.sources import create_feature_source

GRID = VolumeSpace((5, 4, 3), np.diag([3.0, 3.0, 3.0, 1.0]))
LABELS = np.repeat([1, 2, 3], 20)
ATLAS = Atlas("tiny", {1: "Fusiform_R", 2: "Precuneus_L", 3: "Quiet"}, LABELS, GRID, "", "")


def write_tiny_study(root, seed=0, **parameters):
    """Write a study of 60 voxels, in which 0-19 respond to faces and 20-39 to houses."""
    study = TaskStudy(**{"n_subjects": 1, "n_runs": 1, "space": "T1w"} | parameters)
    write_task_study(study, Anatomy(GRID, np.arange(60), np.ones(60), ATLAS), root, seed)
    return root


def find_file(root, ending, subject=1, run=1):
    (path,) = root.rglob(f"sub-{subject:02d}_*run-{run}_*{ending}")
    return path


def edit_table(path, transform):
    table = transform(pd.read_csv(path, sep="\t"))
    table.to_csv(path, sep="\t", index=False, na_rep="n/a")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def list_glm_feature(root, **options):
    source = create_feature_source(root, root.parent / "out", Settings(glm="objects", **options))
    return source, source.list_inputs().features[-1]


def fit_maps(root, **options):
    """Return the flat volumes by (run, name), and the notes."""
    source, feature = list_glm_feature(root, **options)
    _, notes = source.run_participant({"glm": feature.maps})
    maps = {}
    for file in feature.maps:
        name = file.variables.get("condition") or file.variables["contrast"]
        maps[int(file.variables["run"]), name] = ImageFile.open(file.path).read()[0]
    return maps, notes


def build_block_design(onsets, frame_times, confounds=None, censored=(), duration=10.0, **options):
    specification = build_specification(Settings(glm="objects", **options))
    regressors = {
        name: EventRegressor(
            np.array(times, float), np.full(len(times), duration), np.ones(len(times)), "spm"
        )
        for name, times in onsets.items()
    }
    confounds = pd.DataFrame(confounds, index=range(len(frame_times)))
    is_censored = np.isin(np.arange(len(frame_times)), censored)
    return build_run_design(specification, regressors, confounds, frame_times, is_censored)
