"""The page that lists the analyses in an output directory."""

from contextlib import suppress
from pathlib import Path

from bids_wrapi.io.atomic import write_text
from bids_wrapi.reporting.page import Page

ANSWER_FILE_NAME = "answer.txt"
REPORT_FILE_NAME = "report.html"
_TEMPLATE = Path(__file__).parent / "templates" / "index.html"
_SIGNATURE = b"bids_wrapi</title>"


def write_index(output_dir: Path) -> None:
    """Write index.html, unless a file of that name was not written by bids_wrapi.

    Parameters
    ----------
    output_dir
        Each analysis in its `group` directory is listed with its answer.
    """
    path = output_dir / "index.html"
    if path.exists() and _SIGNATURE not in path.read_bytes():
        return
    analyses = []
    for answer in sorted(output_dir.glob(f"group/[!.]*/{ANSWER_FILE_NAME}")):
        with suppress(OSError):  # another run is replacing it, and will write this page again
            sentences = answer.read_text("utf-8", "replace").splitlines()
            has_report = answer.with_name(REPORT_FILE_NAME).exists()
            analyses.append((answer.parent.name, has_report, sentences))
    write_text(path, Page(output_dir).render(_TEMPLATE, title="Analyses", analyses=analyses))
