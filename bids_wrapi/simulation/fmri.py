"""A simulated task-fMRI dataset with fMRIPrep's outputs, whose active regions are known."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from bids_wrapi.array_types import Floats
from bids_wrapi.derivatives.files import write_cells, write_image
from bids_wrapi.io.atomic import write_json
from bids_wrapi.preprocessing.bold import HEAD_RADIUS_MM, MOTION_COLUMNS
from bids_wrapi.simulation.anatomy import SPACE_LABEL, Anatomy
from bids_wrapi.simulation.bids import initialize_dataset

TASK = "objects"
BLOCK_SECONDS = 10.0
BLOCK_INTERVAL_SECONDS = 18.0
NON_STEADY_COUNT = 2
NOISE_AUTOCORRELATION = 0.3


@dataclass(frozen=True)
class TaskStudy:
    """The parameters of a block-design study.

    Attributes
    ----------
    n_subjects, n_runs, n_volumes
    repetition_time
        In seconds. Slice timing is corrected to the middle of each volume.
    regions
        By condition, the AAL regions that respond to it.
    effect, noise
        In percent of the baseline: a sustained response, and the noise's standard deviation.
    space
        The value of the entity `space`.
    """

    n_subjects: int = 8
    n_runs: int = 4
    n_volumes: int = 60
    repetition_time: float = 2.0
    regions: dict[str, tuple[str, ...]] = field(
        default_factory=lambda: {"face": ("Fusiform_R",), "house": ("Precuneus_L",)}
    )
    effect: float = 1.0
    noise: float = 1.0
    space: str = SPACE_LABEL

    @property
    def frame_times(self) -> Floats:
        """The time of each volume in seconds, shape (n_volumes,)."""
        return (np.arange(self.n_volumes) + 0.5) * self.repetition_time


@dataclass(frozen=True)
class SimulatedRun:
    """One run: its events, its confounds table, and its series (n_volumes, n_voxels)."""

    events: pd.DataFrame
    confounds: pd.DataFrame
    series: Floats


def simulate_run(
    study: TaskStudy, patterns: dict[str, Floats], rng: np.random.Generator
) -> SimulatedRun:
    """Simulate responses with AR(1) noise, drift, motion artifacts and non-steady-state volumes.

    Parameters
    ----------
    patterns
        By condition, the sustained response of each voxel in percent, shape (n_voxels,).
    """
    from scipy.signal import lfilter

    times = study.frame_times
    onsets = np.arange(6.0, times[-1] - BLOCK_INTERVAL_SECONDS, BLOCK_INTERVAL_SECONDS)
    conditions = rng.permutation(np.resize(list(patterns), len(onsets)))
    events = pd.DataFrame({"onset": onsets, "duration": BLOCK_SECONDS, "trial_type": conditions})
    confounds = _simulate_confounds(study.n_volumes, rng)

    n_voxels = len(next(iter(patterns.values())))
    innovations = rng.standard_normal((study.n_volumes, n_voxels), np.float32)
    gain = study.noise * np.sqrt(1 - NOISE_AUTOCORRELATION**2)
    percent = lfilter([gain], [1, -NOISE_AUTOCORRELATION], innovations, axis=0)
    drift = np.cos(np.pi * times / (study.n_volumes * study.repetition_time))
    artifacts = np.column_stack([drift, confounds[["trans_x", "trans_y", "trans_z"]] * 10])
    percent += artifacts @ rng.standard_normal((artifacts.shape[1], n_voxels))
    for condition, pattern in patterns.items():
        percent += np.outer(compute_block_response(onsets[conditions == condition], times), pattern)
    percent[:NON_STEADY_COUNT] += 30
    return SimulatedRun(events, confounds, (1000 + 10 * percent).astype(np.float32))


def compute_block_response(onsets: Floats, times: Floats) -> Floats:
    """Compute the double-gamma response to blocks in closed form, with a plateau of 1.

    Parameters
    ----------
    onsets, times
        In seconds: the blocks' starts, and the samples. The result has the shape of `times`.
    """
    from scipy.special import gammainc

    def compute_step_response(delays: Floats) -> Floats:
        delays = np.maximum(delays, 0)
        return (6 * gammainc(6, delays) - gammainc(16, delays)) / 5

    delays = times[:, None] - onsets
    steps = compute_step_response(delays) - compute_step_response(delays - BLOCK_SECONDS)
    return steps.sum(axis=1)


def write_task_study(study: TaskStudy, anatomy: Anatomy, root: Path, seed: int = 0) -> None:
    """Write a raw dataset's events and sidecar, with the BOLD files under derivatives/fmriprep.

    Parameters
    ----------
    anatomy
        Its gray matter is the brain mask.
    root
        The dataset's directory.
    """
    rng = np.random.default_rng(seed)
    subjects = [f"sub-{index + 1:02d}" for index in range(study.n_subjects)]
    ages = rng.integers(20, 60, study.n_subjects)
    initialize_dataset(root, pd.DataFrame({"participant_id": subjects, "age": ages}))
    timing = {"RepetitionTime": study.repetition_time}
    write_json(root / f"task-{TASK}_bold.json", timing | {"TaskName": TASK})
    timing |= {"SliceTimingCorrected": True, "StartTime": study.repetition_time / 2}
    grid = anatomy.grid
    mask = np.isin(np.arange(grid.size), anatomy.voxels).astype(np.uint8)

    for subject in subjects:
        patterns = {
            condition: study.effect * rng.uniform(0.7, 1.3) * anatomy.get_region_mask(regions)
            for condition, regions in study.regions.items()
        }
        for number in range(1, study.n_runs + 1):
            run = simulate_run(study, patterns, rng)
            stem = f"{subject}/func/{subject}_task-{TASK}_run-{number}"
            write_cells(root / f"{stem}_events.tsv", run.events)
            prefix = root / "derivatives" / "fmriprep" / stem
            write_cells(Path(f"{prefix}_desc-confounds_timeseries.tsv"), run.confounds)
            prefix = Path(f"{prefix}_space-{study.space}")
            write_image(Path(f"{prefix}_desc-brain_mask.nii.gz"), grid.to_image(mask))
            volumes = np.zeros((study.n_volumes, grid.size), np.float32)
            volumes[:, anatomy.voxels] = run.series
            image = grid.to_image(volumes)
            image.header["pixdim"][4] = study.repetition_time
            image.header.set_xyzt_units("mm", "sec")
            write_image(Path(f"{prefix}_desc-preproc_bold.nii.gz"), image, **timing)


def _simulate_confounds(n_volumes: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return a table with fMRIPrep's column names, and n/a where fMRIPrep has it."""
    scales = np.repeat([0.02, 0.02 / HEAD_RADIUS_MM], 3)
    steps = rng.standard_normal((n_volumes, len(MOTION_COLUMNS))) * scales
    table = pd.DataFrame(steps.cumsum(axis=0), columns=MOTION_COLUMNS)
    table["framewise_displacement"] = np.append(np.nan, np.abs(steps[1:] / scales).sum(axis=1) / 50)
    for name in ("white_matter", "csf"):
        table[name] = 1000 + rng.standard_normal(n_volumes)
    for index in range(NON_STEADY_COUNT):
        table[f"non_steady_state_outlier{index:02d}"] = 1 * (table.index == index)
    return table
