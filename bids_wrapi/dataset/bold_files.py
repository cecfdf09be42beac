"""The preprocessed BOLD files of a task, in one output space."""

import re
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bids_wrapi.config import Settings
from bids_wrapi.config.options import GLM_FEATURE
from bids_wrapi.dataset.index import MapFile, index_maps
from bids_wrapi.dataset.selection import select_by_entities
from bids_wrapi.dataset.specs import filter_maps, merge_hemisphere_pairs, parse_query, read_filters
from bids_wrapi.errors import (
    DataError,
    NothingSelectedError,
    UsageError,
    format_list,
    suggest_closest_match,
)
from bids_wrapi.spaces.templates import TemplateSpace

_BOLD_NAME = re.compile(r"_bold\.(nii|nii\.gz|dtseries\.nii|func\.gii)$")
# Files of one run that differ in these are alternative outputs, of which one is used.
_OUTPUT_VARIABLES = (
    "space",
    "res",
    "density",
    "desc",
    "extension",
    "echo",
    "part",
    "pipeline",
    "cohort",
)


def index_bold_files(roots: Sequence[Path]) -> list[MapFile]:
    """List the BOLD files under `roots`, raw or preprocessed: volumes, CIFTI and GIFTI.

    Returns
    -------
    files
        With their entities as variables. A GIFTI pair is listed by its left hemisphere.
    """
    return merge_hemisphere_pairs(index_maps(roots, lambda name: bool(_BOLD_NAME.search(name))))


def is_preprocessed(file: MapFile) -> bool:
    """Return whether a BOLD file is a derivative.

    Parameters
    ----------
    file
        A raw file has neither a `space` nor a `desc` entity.
    """
    return "space" in file.variables or "desc" in file.variables


def get_bold_template(file: MapFile) -> TemplateSpace:
    """Return the space of a BOLD file.

    Returns
    -------
    template
        Native if the file names none, as in fMRIPrep's outputs.
    """
    template = file.resolve_template([file.path.name])
    return template if template.name else TemplateSpace("native")


def find_task_files(
    bids_dir: Path, settings: Settings, task: str, filters: Mapping[str, Any]
) -> list[MapFile]:
    """Find every subject's preprocessed runs of a task, in the preferred kind of output.

    Parameters
    ----------
    settings
        Provides -d, --bids-filter-file, and any --select of an entity.
    filters
        Further accepted values of entities, as in a filter file.
    """
    roots = settings.derivatives or [bids_dir]
    preprocessed = list(filter(is_preprocessed, index_bold_files(roots)))
    files = filter_maps(preprocessed, {"task": [task]})
    if not files:
        tasks = sorted({file.variables.get("task", "") for file in preprocessed} - {""})
        hint = "Run fMRIPrep first, and point -d at its output: the names need _space- or _desc-."
        if tasks:
            hint = f"Choose from {format_list(tasks)}.{suggest_closest_match(task, tasks)}"
        raise NothingSelectedError(
            f"There is no preprocessed BOLD of task '{task}' in {format_list(roots)}.\n{hint}"
        )
    queries = read_filters(settings.bids_filter_file, settings.filter_names)
    for query in (parse_query(filters), {**queries.get("", {}), **queries.get(GLM_FEATURE, {})}):
        files = filter_maps(files, query)
        if not files:
            raise NothingSelectedError(
                f"No run of task '{task}' has the entities {query}.\n"
                "Check --bids-filter-file, and the Input of --stats-model."
            )
    return _select_output_kind(select_by_entities(files, settings.select))


def validate_bold_space(files: Sequence[MapFile], settings: Settings) -> None:
    """Raise DataError if a model across subjects would get runs in a subject's own space.

    Parameters
    ----------
    files
        The selected runs, which are of one kind.
    settings
        Without --cv, a single subject is decoded by run.
    """
    is_by_run = settings.cv == "run" or (not settings.cv and len({f.subject for f in files}) == 1)
    is_across_subjects = settings.apply or (settings.target and not is_by_run)
    if is_across_subjects and get_bold_template(files[0]).is_native:
        hint = "" if settings.apply else "To decode within each subject, give --cv run. "
        raise DataError(
            f"{files[0].path} is in the subject's own space, so its voxels do not correspond to "
            f"those of other subjects.\n{hint}Across subjects, use outputs in a standard space, "
            "whose names have _space-<label>."
        )


def _select_output_kind(files: list[MapFile]) -> list[MapFile]:
    """Return the files of the best kind, or raise UsageError if one run has two equally good."""
    best_rank = min(map(_rank_output, files))
    files = [file for file in files if _rank_output(file) == best_rank]
    by_run = defaultdict(list)
    for file in files:
        entities = frozenset(
            item for item in file.variables.items() if item[0] not in _OUTPUT_VARIABLES
        )
        by_run[file.subject, entities].append(file)
    for first, *others in by_run.values():
        for name in _OUTPUT_VARIABLES:
            values = sorted({file.variables.get(name, "") for file in [first, *others]})
            if len(values) > 1:
                options = [shlex.join(["--select", f"{name}={text}"]) for text in values if text]
                raise UsageError(
                    f"One run has several preprocessed BOLD files, which differ in {name}:\n"
                    f"  {first.path}\n  {others[0].path}\nChoose with {' or '.join(options)}."
                )
    return files


def _rank_output(file: MapFile) -> tuple[bool, ...]:
    """Return a sort key: standard spaces first, then volumes, then fMRIPrep's main output."""
    variables = file.variables
    return (
        get_bold_template(file).is_native,
        "space" not in variables,
        not variables.get("extension", "").startswith(".nii"),
        file.path.suffix == ".gii",
        variables.get("desc", "preproc") != "preproc",
        "echo" in variables,
        variables.get("part", "mag") != "mag",
    )
