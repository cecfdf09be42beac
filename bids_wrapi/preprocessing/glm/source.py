"""The feature of --glm: one effect map for each run and each condition or contrast."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

from bids_wrapi.config import Settings
from bids_wrapi.config.options import GLM_FEATURE
from bids_wrapi.config.values import FeatureSpec
from bids_wrapi.dataset.bold_files import find_task_files, get_bold_template, validate_bold_space
from bids_wrapi.dataset.cohort import ComputedInputs
from bids_wrapi.dataset.index import MapFile
from bids_wrapi.dataset.inheritance import InheritanceResolver
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.dataset.selection import preselect_files
from bids_wrapi.dataset.specs import FeatureFiles
from bids_wrapi.derivatives.root import initialize_derivative
from bids_wrapi.errors import (
    DataError,
    ErrorCollector,
    NothingSelectedError,
    UserError,
    format_list,
    suggest_closest_match,
)
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.preprocessing.bold import find_bold_run
from bids_wrapi.preprocessing.glm.design import get_condition_key
from bids_wrapi.preprocessing.glm.means import write_mean_maps
from bids_wrapi.preprocessing.glm.run import INPUT_UNITS, PlannedRun, fit_run, plan_run
from bids_wrapi.preprocessing.glm.specification import GlmSpecification, build_specification
from bids_wrapi.preprocessing.glm.transformations import list_required_names
from bids_wrapi.preprocessing.registration_checks import Morphometry
from bids_wrapi.preprocessing.sources import FeatureSource, MapsByFeature
from bids_wrapi.runtime.resources import (
    BASE_MEMORY_MB,
    MemoryEstimate,
    create_executor,
    map_collecting_errors,
)

log = logging.getLogger(__name__)

# A brain fills about a quarter of its image, at 4 bytes a value; this leaves a margin.
VOLUME_BYTES_PER_VALUE = 1.5
# A surface file is read whole, and converted.
SURFACE_BYTES_PER_VALUE = 10.0
RUN_OVERHEAD_MB = 150


class GlmSource(FeatureSource):
    """Adds the feature of --glm to those of another source."""

    def __init__(
        self, others: FeatureSource, bids_dir: Path, output_dir: Path, settings: Settings
    ) -> None:
        self._others = others
        self._bids_dir = bids_dir
        self._output_dir = output_dir
        self._settings = settings
        self._resolver = InheritanceResolver(bids_dir)
        self._runs_by_map: dict[Path, PlannedRun] = {}

    @cached_property
    def _specification(self) -> GlmSpecification:
        return build_specification(self._settings)

    def list_inputs(self) -> ComputedInputs:
        """Validate the selected runs, and declare the maps of those that are not excluded."""
        specification = self._specification
        model = specification.stats_model
        files = find_task_files(
            self._bids_dir, self._settings, specification.task, model.filters if model else {}
        )
        selected = preselect_files(files, self._bids_dir, self._settings)
        validate_bold_space(selected, self._settings)
        runs = self._plan_runs(selected)
        selected_paths = {file.path for file in selected}
        self._validate_names(runs, [file for file in files if file.path not in selected_paths])

        maps = []
        excluded = []
        for run in runs:
            reason = self._find_exclusion_reason(run)
            if reason:
                excluded.append((run.file.subject, f"{run.outputs.name} {reason}"))
                continue
            for name, path in run.map_paths.items():
                self._runs_by_map[path] = run
                maps.append(self._describe_map(run.file, name, path))
        if not maps:
            reasons = "".join(f"  {reason}\n" for _, reason in excluded[:20])
            raise NothingSelectedError(
                f"Every run of task {specification.task} is excluded:\n{reasons}"
                "Check the events and the confounds, --censor-fd and --max-censored."
            )
        spec = FeatureSpec(GLM_FEATURE, f"task={specification.task}")
        subjects = frozenset(file.subject for file in files)
        # Runs that differ in `acq` are repeats, like those that differ in `dir`.
        feature = FeatureFiles(spec, maps, frozenset({"acquisition"}), subjects, excluded=excluded)
        inputs = self._others.list_inputs()
        return inputs._replace(features=[*inputs.features, feature])

    def run_participant(self, by_feature: MapsByFeature) -> tuple[MapsByFeature, list[str]]:
        """Fit the selected runs, and write their maps and each session's means."""
        by_feature, notes = self._others.run_participant(by_feature)
        runs = self._fit_runs(by_feature[GLM_FEATURE])
        write_mean_maps(runs)
        return by_feature, notes + self._collect_notes(runs)

    def run_group(
        self, samples: Samples, saved: TissueTemplate | None = None
    ) -> tuple[Samples, Morphometry | None]:
        """Fit the samples' runs whose maps are not current, and append notes to the samples."""
        samples, morphometry = self._others.run_group(samples, saved)
        runs = self._fit_runs(chain(*samples.maps[GLM_FEATURE]))
        return replace(samples, notes=samples.notes + self._collect_notes(runs)), morphometry

    def _plan_run(self, file: MapFile) -> PlannedRun:
        bold = find_bold_run(file.path, self._resolver)
        return plan_run(file, bold, self._specification, self._bids_dir, self._output_dir)

    def _plan_runs(self, files: Sequence[MapFile]) -> list[PlannedRun]:
        """Plan all runs, and raise their errors as one."""
        errors = ErrorCollector()
        runs = []
        for file in files:
            with errors.collect_errors():
                runs.append(self._plan_run(file))
        errors.raise_any()
        first_runs: dict[object, PlannedRun] = {}
        for run in runs:
            for key in (run.outputs.prefix, (run.file.subject, run.record.bold_signature)):
                first = first_runs.setdefault(key, run)
                if first is not run:
                    raise DataError(
                        f"These two files hold the same run:\n  {first.bold.path}\n"
                        f"  {run.bold.path}\nRemove one of them."
                    )
        return runs

    def _validate_names(self, runs: list[PlannedRun], unselected: list[MapFile]) -> None:
        """Require each name in the contrasts and the stats model to occur in some run.

        The `unselected` runs count too, since one subject may lack a condition altogether.
        """
        specification = self._specification
        terms = list(chain(*specification.contrasts.values()))
        model = specification.stats_model
        columns = list_required_names(model) if model else []

        def iter_runs() -> Iterator[PlannedRun]:
            yield from runs
            for file in unselected:
                with suppress(UserError):
                    yield self._plan_run(file)

        known: set[str] = set()
        for run in iter_runs():
            known.update(run.record.conditions)
            keys = set(map(get_condition_key, run.record.conditions))
            terms = [term for term in terms if get_condition_key(term) not in keys]
            present = {*run.record.conditions, *run.record.confounds}
            columns = [name for name in columns if name not in present]
            if not terms and not columns:
                return
        name = [*columns, *terms][0]
        owner = f"{model.path}" if model and columns else "A contrast"
        raise DataError(
            f"{owner} names '{name}', which no run of task {specification.task} has."
            f"{suggest_closest_match(name, known)}\n"
            f"The conditions are {format_list(sorted(known), 30) or 'none'}."
        )

    def _find_exclusion_reason(self, run: PlannedRun) -> str:
        """Return the predicate of a sentence on why the run is excluded, or ""."""
        specification = self._specification
        fraction = run.record.high_motion_fraction
        if fraction > specification.max_censored_fraction:
            return (
                f"has high motion: {fraction:.1%} of its volumes exceed "
                f"{specification.max_displacement:g} mm of framewise displacement, and the limit "
                f"is {specification.max_censored_fraction:.0%}"
            )
        if run.record.contrasts:
            return ""
        return "lacks a condition of every contrast" if specification.contrasts else "has no event"

    def _describe_map(self, bold: MapFile, name: str, path: Path) -> MapFile:
        """Return a map with the variables of its run, and its condition or contrast."""
        specification = self._specification
        variables = bold.variables | {"suffix": "statmap", specification.variable: name}
        if specification.stats_model:
            variables["stats_model"] = specification.stats_model.fingerprint
        return MapFile(bold.subject, path, variables, template=get_bold_template(bold))

    def _fit_runs(self, maps: Iterable[MapFile]) -> list[PlannedRun]:
        """Fit the runs of `maps` that are not current, and return all their runs."""
        all_runs = (self._runs_by_map[file.path] for file in maps)
        runs = list({run.outputs.prefix: run for run in all_runs}.values())
        pending = [run for run in runs if run.design]
        if len(pending) < len(runs):
            log.info("Reused the GLM of %d of %d runs.", len(runs) - len(pending), len(runs))
        if pending:
            initialize_derivative(self._output_dir, self._bids_dir)
            memory = MemoryEstimate(BASE_MEMORY_MB, max(map(_estimate_megabytes, pending)))
            executor = create_executor(self._settings, memory)
            with executor.limit_blas_threads():
                map_collecting_errors(fit_run, pending, executor, f"GLM of {len(pending)} runs")
        examples = {run.record.units: run.bold.path for run in runs}
        if len(examples) > 1:
            raise DataError(
                f"The mean of {examples[INPUT_UNITS]} was subtracted, but not that of other runs, "
                "so their effects are in different units.\nPreprocess all runs in the same way."
            )
        return runs

    def _collect_notes(self, runs: list[PlannedRun]) -> list[str]:
        """Return one sentence for each distinct note, with the runs that it applies to."""
        specification = self._specification
        map_names = {get_condition_key(name): name for run in runs for name in run.record.contrasts}
        map_names |= {get_condition_key(name): name for name in specification.contrasts}
        runs_by_note = defaultdict(list)
        for run in runs:
            notes = list(run.record.notes)
            present = set(map(get_condition_key, run.record.contrasts))
            absent = sorted(name for key, name in map_names.items() if key not in present)
            if absent:
                notes.append(f"For lack of events, there is no map of {format_list(absent)}")
            if run.record.units == INPUT_UNITS:
                notes.append("The BOLD signal has no baseline, so effects are not in percent")
            if "space" not in run.file.variables:
                notes.append("The BOLD file names no space; check that the runs are coregistered")
            for note in notes:
                runs_by_note[note].append(run.outputs.name)
        notes = [f"{note}: {format_list(names, 4)}." for note, names in runs_by_note.items()]
        return notes + (specification.stats_model.notes if specification.stats_model else [])


def _estimate_megabytes(run: PlannedRun) -> float:
    is_volume = run.bold.path.suffix != ".gii" and ".dtseries" not in run.bold.path.suffixes
    bytes_per_value = VOLUME_BYTES_PER_VALUE if is_volume else SURFACE_BYTES_PER_VALUE
    return RUN_OVERHEAD_MB + run.value_count * bytes_per_value / 1e6
