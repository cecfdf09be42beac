"""The kinds, labels and provenance of the files that sites send."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from bids_wrapi.analyses.agreement import ALL_MODELS
from bids_wrapi.derivatives.consortium_schemas import VALIDATION_FORMAT
from bids_wrapi.derivatives.summary import validate_file_size
from bids_wrapi.errors import UsageError
from bids_wrapi.io.naming import to_label


class _Header(msgspec.Struct):
    format: str


def is_validation_file(path: Path) -> bool:
    """Return whether a JSON file declares the format of a site's validation.

    Parameters
    ----------
    path
        If it cannot be read, the result is False, and the reader of its format reports why.
    """
    validate_file_size(path)
    try:
        return msgspec.json.decode(path.read_bytes(), type=_Header).format == VALIDATION_FORMAT.name
    except (OSError, msgspec.DecodeError):
        return False


def describe_source(path: Path) -> dict[str, str]:
    """Return a file's entry in provenance.json.

    Returns
    -------
    entry
        With `path` and `sha256`.
    """
    return {"path": str(path), "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def select_labels(proposals: Sequence[Sequence[str]], paths: Sequence[Path]) -> list[str]:
    """Return a unique label per file, using its next candidate where labels collide.

    Parameters
    ----------
    proposals
        Each file's candidates, by preference. If colliding files have no other, raise UsageError.
    paths
        For the error message.
    """
    candidates = [list(map(to_label, texts)) for texts in proposals]
    while True:
        labels = [remaining[0] for remaining in candidates]
        keys = [label.casefold() for label in labels]
        reserved = [ALL_MODELS, "", *keys]
        collisions = [index for index, key in enumerate(keys) if reserved.count(key) > 1]
        if not collisions:
            return labels
        if all(len(candidates[index]) == 1 for index in collisions):
            files = "".join(f"  '{labels[index]}' in {paths[index]}\n" for index in collisions)
            raise UsageError(
                f"These files have no unique label:\n{files}"
                "Write them as LABEL=FILE, or have each site run with a different --name."
            )
        for index in collisions:
            candidates[index] = candidates[index][1:] or candidates[index]
