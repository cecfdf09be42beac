"""The last step of every analysis: its directory, its answer, its report and the index."""

import logging
from collections.abc import Callable
from pathlib import Path

from bids_wrapi.derivatives.root import stage_analysis_directory
from bids_wrapi.io.atomic import write_text
from bids_wrapi.reporting.index_page import ANSWER_FILE_NAME, REPORT_FILE_NAME, write_index
from bids_wrapi.reporting.page import Page

log = logging.getLogger(__name__)


def write_results(
    output_dir: Path,
    name: str,
    write_files: Callable[[Path], None],
    answer: list[str],
    render_report: Callable[[Page], str] | None,
) -> None:
    """Write group/`name` atomically, update the index page, and log the answer.

    Parameters
    ----------
    write_files
        Writes the tables and maps in the directory that it is given.
    answer
        The sentences that summarize the results.
    render_report
        Returns the report's HTML. None for --no-report.
    """
    with stage_analysis_directory(output_dir, name) as directory:
        write_files(directory)
        write_text(directory / ANSWER_FILE_NAME, "\n".join(answer) + "\n")
        if render_report is not None:
            log.info("Drawing the report")
            write_text(directory / REPORT_FILE_NAME, render_report(Page(directory)))
    write_index(output_dir)
    for sentence in answer:
        log.info("%s", sentence)
    log.info("Results are in %s", output_dir / "group" / name)
