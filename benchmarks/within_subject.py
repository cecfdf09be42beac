"""False-positive rates of --cv run, from simulated BOLD in which the conditions do not differ."""

import argparse
import tempfile
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from benchmarks.measuring import print_row, start_table
from benchmarks.scenarios import RegionScoresOnly
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.subject_scores import SubjectScores, SubjectStudy
from bids_wrapi.config import Settings
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.derivatives.overview import OverviewEntry
from bids_wrapi.features.assembly import create_empty_feature
from bids_wrapi.preprocessing.glm.design import build_run_design
from bids_wrapi.preprocessing.glm.events import EventRegressor
from bids_wrapi.preprocessing.glm.solver import estimate_contrasts
from bids_wrapi.preprocessing.glm.specification import build_specification
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.atlas import Atlas
from bids_wrapi.spaces.volume import VolumeSpace
from bids_wrapi.workflows.jobs import plan_models

N_SUBJECTS = 3
N_VOXELS = 60
FRAME_TIMES = 2.0 * np.arange(70)
REGIONS = {index: f"region_{index}" for index in range(1, 7)}
GRID = VolumeSpace((N_VOXELS, 1, 1), np.eye(4))
ATLAS = Atlas("x", REGIONS, np.resize(list(REGIONS), N_VOXELS), GRID, "", "")


@dataclass(frozen=True)
class NullStudy:
    """Blocks of the conditions in `order`, which all evoke one response that varies by run."""

    order: str = "ababab"
    n_runs: int = 8
    is_shuffled: bool = True
    options: dict = field(default_factory=dict)

    def analyze_subject(self, settings, rng):
        """Simulate one subject's runs, fit their GLMs, and return the overview entry."""
        classes = tuple(sorted(set(self.order)))
        response = rng.normal(size=N_VOXELS)
        maps = []
        for _ in range(self.n_runs):
            order = "".join(rng.permutation(list(self.order))) if self.is_shuffled else self.order
            design = build_block_design(order)
            noise = lfilter([1], [1, -0.4], rng.normal(size=(len(FRAME_TIMES), N_VOXELS)), axis=0)
            noise += rng.normal(size=(len(FRAME_TIMES), 1))
            blocks = design.matrix[list(classes)].sum(axis=1)
            series = noise + np.outer(blocks, response + 0.3 * rng.normal(size=N_VOXELS))
            maps.append(estimate_contrasts(series, design.orthonormal, design.is_censored))
        runs = np.repeat(np.arange(self.n_runs), len(classes))
        target = np.resize(np.arange(len(classes), dtype=float), len(runs))
        table = pd.DataFrame({"participant_id": "sub-01", "run": runs})
        plan = plan_models(Samples(table, target, classes, {}, runs, [], [], []), settings)
        with tempfile.TemporaryDirectory() as directory:
            voxels = np.arange(N_VOXELS)
            feature = create_empty_feature("glm", len(runs), voxels, [ATLAS], plan, Path(directory))
            feature.stores[0].write_rows(0, np.concatenate(maps).astype(np.float32))
            (model,) = run_analyses(plan, [feature], Executor(), [RegionScoresOnly])
        z = pd.DataFrame(model.regions["glm", "x"].z[:, :-1], columns=list(REGIONS.values()))
        return OverviewEntry({}, model.scores, {"glm": z})

    def collect_p_values(self, seed, n_permutations=99):
        """Return each kind of p-value of one simulated study."""
        options = {"cv": "run", "localize": ("none",), "n_permutations": n_permutations}
        settings = Settings(seed=seed, **options, **self.options)
        rng = np.random.default_rng(seed)
        entries = [self.analyze_subject(settings, rng) for _ in range(N_SUBJECTS)]
        studies = [SubjectStudy("sub-01", self.n_runs, settings)] * N_SUBJECTS
        group = SubjectScores.compute(settings, tuple(set(self.order)), [], studies, entries)
        return {
            "one subject's AUC": group.subjects["p"][0],
            "any subject, corrected": group.subjects["p_fwe"].min(),
            "mean AUC": group.scores["auc"].p,
            "any region, corrected": group.regions["p_z_fwe"].min(),
        }


@cache
def build_block_design(order):
    """Build the design of 10 s blocks, one every 20 s."""
    onsets = 6.0 + 20 * np.arange(len(order))
    regressors = {}
    for name in sorted(set(order)):
        own = onsets[np.array(list(order)) == name]
        regressors[name] = EventRegressor(own, np.full(len(own), 10.0), np.ones(len(own)), "spm")
    confounds = pd.DataFrame(index=range(len(FRAME_TIMES)))
    specification = build_specification(Settings(glm="task"))
    return build_run_design(specification, regressors, confounds, FRAME_TIMES, FRAME_TIMES < 0)


NULL_STUDIES = {
    "8 runs, random order": NullStudy(),
    "4 runs, random order": NullStudy(n_runs=4),
    "one order in all runs": NullStudy("aaabbb", is_shuffled=False),
    "5 blocks against 1": NullStudy("aabaaa"),
    "3 classes, ridge": NullStudy("aabbcc", n_runs=6, options={"machine": "ridge"}),
    "5 blocks against 1, one order": NullStudy("baaaaa", is_shuffled=False),
}


def main(n_trials):
    """Print the percentage of each kind of p-value that is at most 0.05."""
    for index, (name, study) in enumerate(NULL_STUDIES.items()):
        p = pd.DataFrame(map(study.collect_p_values, range(n_trials)))
        if not index:
            start_table("design", *p)
        print_row(name, *(f"{rate:.1%}" for rate in (p <= 0.05).mean()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=400)
    main(parser.parse_args().trials)
