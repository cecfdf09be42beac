"""The first-level model of one run: its plan, its fit and its files."""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from bids_wrapi import __version__
from bids_wrapi.array_types import Bools, Floats
from bids_wrapi.dataset.index import MapFile, get_relative_parts
from bids_wrapi.derivatives.files import write_cells
from bids_wrapi.errors import DataError, MissingInputError
from bids_wrapi.io.atomic import translate_write_errors, write_json
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.bold import BoldRun, Denoising, list_confound_names, load_denoising
from bids_wrapi.preprocessing.glm.design import RunDesign, SingularDesignError, build_run_design
from bids_wrapi.preprocessing.glm.events import (
    EventRegressor,
    Events,
    read_events,
    split_conditions,
    validate_event_span,
)
from bids_wrapi.preprocessing.glm.figure import write_design_figure
from bids_wrapi.preprocessing.glm.outputs import (
    RunOutputs,
    RunRecord,
    compute_file_signature,
    list_map_parts,
)
from bids_wrapi.preprocessing.glm.series import get_map_extension, open_series
from bids_wrapi.preprocessing.glm.solver import estimate_contrasts
from bids_wrapi.preprocessing.glm.specification import GlmSpecification
from bids_wrapi.preprocessing.glm.transformations import (
    list_referenced_names,
    match_names,
    transform_variables,
)

PERCENT_UNITS = "percent signal change"
INPUT_UNITS = "those of the BOLD file"
MIN_VOLUME_COUNT = 10
# The median ratio of a time series's mean to its range. It is near 0 if the mean was subtracted.
MIN_BASELINE_RATIO = 0.1
# Of the median baseline. Below it, noise in percent of the baseline would dominate the kernel.
MIN_BASELINE_FRACTION = 0.05


@dataclass
class PlannedRun:
    """A run whose inputs have been validated, and whose maps may exist already.

    Attributes
    ----------
    file, bold, outputs
    record
        Complete if the maps are current; otherwise without `units`.
    design
        What `fit_run` needs. None if the maps are current, or the run is excluded for motion.
    value_count
        The size of the time series, for estimating memory; 0 if the maps are current.
    """

    file: MapFile
    bold: BoldRun
    outputs: RunOutputs
    record: RunRecord
    design: RunDesign | None = None
    value_count: int = 0

    @property
    def map_paths(self) -> dict[str, Path]:
        """The path of each map, by name."""
        return self.outputs.get_map_paths(self.record.contrasts, get_map_extension(self.bold.path))


def plan_run(
    file: MapFile, bold: BoldRun, specification: GlmSpecification, bids_dir: Path, output_dir: Path
) -> PlannedRun:
    """Validate a run and build its design, unless its maps are current. Nothing is written.

    Parameters
    ----------
    file, bold
        The BOLD file with its entities, and with its companion files.
    """
    if bold.events_path is None:
        raise MissingInputError(
            f"No events.tsv applies to {bold.path}.\nPut it beside that file, or in the same "
            f"subdirectory of {bids_dir}; BIDS_DIR should be the raw dataset, with -d naming the "
            "preprocessed one."
        )
    outputs = RunOutputs.from_bold(file, specification.fingerprint, bids_dir, output_dir)
    series_paths = list_map_parts(bold.path)
    signature = compute_fingerprint([compute_file_signature(path, True) for path in series_paths])
    companions = [path for path in (bold.events_path, bold.confounds_path, bold.mask_path) if path]
    checksums = list(map(compute_file_signature, companions))
    model = specification.fingerprint, __version__
    fingerprint = compute_fingerprint(signature, checksums, bold.metadata, model)
    stored = outputs.read_record()
    if stored and stored.source_fingerprint == fingerprint:
        run = PlannedRun(file, bold, outputs, stored)
        paths = [part for path in run.map_paths.values() for part in list_map_parts(path)]
        if all(path.is_file() for path in [*paths, outputs.get_design_path(".tsv")]):
            return run

    series = open_series(bold.path)
    if series.n_volumes < MIN_VOLUME_COUNT:
        raise DataError(
            f"{bold.path} has {series.n_volumes} volumes, and a run needs {MIN_VOLUME_COUNT}.\n"
            "Give the entire time series, or remove the file."
        )
    repetition_time = bold.get_repetition_time(series.header_repetition_time)
    start_time = bold.get_start_time(repetition_time)
    events = read_events(bold.events_path, series.n_volumes, repetition_time, bold.path)
    regressors, denoising, notes = _read_regressors(
        bold, specification, events, series.n_volumes, repetition_time
    )
    if not bold.is_repetition_time_confirmed(series.header_repetition_time):
        timing_path = bold.metadata_paths.get("RepetitionTime", bold.path)
        notes += validate_event_span(events, series.n_volumes, repetition_time, timing_path)
    displacement = denoising.displacement[~denoising.is_non_steady]
    displacement = displacement[~np.isnan(displacement)]
    record = RunRecord(
        source_fingerprint=fingerprint,
        bold_signature=signature,
        sources=["/".join(get_relative_parts(p, bids_dir)) for p in [*series_paths, *companions]],
        repetition_time=repetition_time,
        start_time=start_time,
        volume_count=series.n_volumes,
        non_steady_count=int(denoising.is_non_steady.sum()),
        high_motion_count=int(denoising.is_high_motion.sum()),
        mean_displacement=float(displacement.mean()) if len(displacement) else None,
        max_displacement=float(displacement.max()) if len(displacement) else None,
        conditions=list(regressors),
        confounds=list(denoising.regressors),
        hrfs=sorted({regressor.hrf for regressor in regressors.values() if regressor.hrf}),
        notes=notes,
    )
    if record.high_motion_fraction > specification.max_censored_fraction:
        return PlannedRun(file, bold, outputs, record)

    frame_times = start_time + repetition_time * np.arange(series.n_volumes)
    try:
        design = build_run_design(
            specification, regressors, denoising.regressors, frame_times, denoising.is_censored
        )
    except SingularDesignError as error:
        raise DataError(
            f"The design of {bold.path} is singular: {error}.\nCorrect or merge the conditions in "
            f"{bold.events_path}, or use fewer regressors (--denoise, --high-pass, --censor-fd)."
        ) from error
    record.task_column_count = design.n_task_columns
    record.contrasts = design.contrasts
    record.notes = notes + design.notes
    return PlannedRun(file, bold, outputs, record, design, series.n_volumes * series.size)


def fit_run(run: PlannedRun) -> None:
    """Fit a run that has a `design`, and write its maps, design matrix, figure and sidecar.

    Parameters
    ----------
    run
        Its record is completed, and its design released, in place.
    """
    design = run.design
    assert design is not None
    series = open_series(run.bold.path)
    values, elements = series.read_series(run.bold)
    means, ranges = _compute_means_and_ranges(values, design.is_censored)
    is_valid = np.isfinite(means) & (ranges > 0)
    if not is_valid.any():
        mask_text = f" inside {run.bold.mask_path}" if run.bold.mask_path else ""
        raise DataError(
            f"{run.bold.path} has no finite time series that varies{mask_text}.\n"
            "Preprocess the run again, or remove it."
        )
    has_baseline = np.median(means[is_valid] / ranges[is_valid]) > MIN_BASELINE_RATIO
    if has_baseline:
        is_valid &= means > MIN_BASELINE_FRACTION * np.median(means[is_valid])
    with np.errstate(invalid="ignore"):  # the invalid elements are discarded
        effects = estimate_contrasts(values, design.orthonormal, design.is_censored)[:, is_valid]
    del values
    if has_baseline:
        effects *= 100 / means[is_valid]
    run.record.units = PERCENT_UNITS if has_baseline else INPUT_UNITS

    record_path = run.outputs.get_design_path(".json")
    # Delete the sidecar first, or a crash could leave the old fingerprint on new maps.
    with translate_write_errors(record_path):
        record_path.unlink(missing_ok=True)
    paths = run.map_paths
    for (name, weights), effect in zip(design.contrasts.items(), effects, strict=True):
        flat = np.zeros(series.size, np.float32)
        flat[elements[is_valid]] = effect
        series.write_map(paths[name], flat)
        sidecar = {"Contrast": name, "Weights": weights, "Units": run.record.units}
        write_json(get_sidecar_path(paths[name]), sidecar | {"Sources": run.record.sources})
    write_cells(run.outputs.get_design_path(".tsv"), design.matrix)
    figure_path = run.outputs.get_design_path(".png")
    write_design_figure(figure_path, design.matrix, design.n_task_columns, run.outputs.name)
    write_json(record_path, msgspec.to_builtins(run.record))
    run.design = None


def get_sidecar_path(path: Path) -> Path:
    """Return the path of a map's JSON sidecar.

    Parameters
    ----------
    path
        The map, whose name has no dot before its extension.
    """
    return path.with_name(path.name.partition(".")[0] + ".json")


def _read_regressors(
    bold: BoldRun,
    specification: GlmSpecification,
    events: Events,
    n_volumes: int,
    repetition_time: float,
) -> tuple[dict[str, EventRegressor], Denoising, list[str]]:
    """Return the run's event regressors, its confounds and censored volumes, and notes."""
    notes = list(events.notes)
    model = specification.stats_model
    strategy = specification.strategy
    if model:
        strategy = ("none", *match_names(list_confound_names(bold), list_referenced_names(model)))
    denoising = load_denoising(bold, n_volumes, strategy, specification.max_displacement)
    if np.isnan(denoising.displacement).all():
        notes.append("No confounds table gives the head motion, so it is not corrected or checked")
    if model:
        variables = transform_variables(model, events, denoising.regressors, repetition_time)
        return variables.regressors, denoising._replace(regressors=variables.confounds), notes
    regressors, condition_notes = split_conditions(events, specification.hrf, specification.task)
    return regressors, denoising, notes + condition_notes


def _compute_means_and_ranges(values: Floats, is_censored: Bools) -> tuple[Floats, Floats]:
    """Return each column's mean and range over the retained rows, without copying `values`."""
    is_retained = ~is_censored[:, None]
    with np.errstate(invalid="ignore"):
        means = values.mean(axis=0, dtype=float, where=is_retained)
        maxima = values.max(axis=0, where=is_retained, initial=-np.inf)
        return means, maxima - values.min(axis=0, where=is_retained, initial=np.inf)
