"""bids_wrapi-compare: compare site summaries or any maps, or gather validations."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from bids_wrapi.analyses.consortium import results, validation
from bids_wrapi.analyses.consortium.inputs import is_validation_file
from bids_wrapi.analyses.consortium.maps import MapOptions, compare_maps
from bids_wrapi.analyses.consortium.summaries import compare_summaries
from bids_wrapi.derivatives.root import initialize_derivative
from bids_wrapi.workflows.participant import log_warnings
from bids_wrapi.workflows.publishing import write_results


def run_compare(
    output_dir: Path,
    files: Sequence[tuple[str, Path]],
    map_options: MapOptions | None,
    name: str | None,
    no_report: bool,
) -> None:
    """Compare the files, and write the results to group/`name`.

    Parameters
    ----------
    files
        Each file's label and path. An empty label selects the default.
    map_options
        None if the files are summaries or validation files.
    name
        By default "comparison", or "validation" for validation files.
    """
    if not map_options and any(is_validation_file(path) for _, path in files):
        _run_validation(output_dir, files, name or "validation", no_report)
        return
    name = name or "comparison"
    consortium = compare_maps(files, map_options) if map_options else compare_summaries(files)
    log_warnings(consortium.notes)
    initialize_derivative(output_dir, None)
    render = None if no_report else partial(results.render_report, consortium, name)
    write_files = partial(results.write_outputs, consortium)
    answer = results.describe_results(consortium)
    write_results(output_dir, name, write_files, answer, render)


def _run_validation(
    output_dir: Path, files: Sequence[tuple[str, Path]], name: str, no_report: bool
) -> None:
    """Gather the sites' validation files, and write their table to group/`name`."""
    gathered = validation.gather_validations(files)
    initialize_derivative(output_dir, None)
    render = None if no_report else partial(validation.render_report, gathered, name)
    write_files = partial(validation.write_outputs, gathered)
    write_results(output_dir, name, write_files, validation.describe_results(gathered), render)
