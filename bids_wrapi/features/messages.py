"""Parts that the error messages about damaged maps share."""

from collections.abc import Iterable, Sequence

from bids_wrapi.errors import format_list
from bids_wrapi.features.prepared import PreparedMap

MAX_LISTED_FILES = 12
MAX_LISTED_SUBJECTS = 100


def format_files(maps: Sequence[PreparedMap], details: Sequence[str]) -> str:
    """Return an indented line for each map, with its subject, its file and its detail.

    Parameters
    ----------
    maps, details : shape (n_maps,)
        The first MAX_LISTED_FILES are listed, and the remainder is counted.
    """
    lines = [
        f"  {prepared.participant_id}, {prepared.source.parent / prepared.name}: {detail}\n"
        for prepared, detail in zip(maps[:MAX_LISTED_FILES], details, strict=False)
    ]
    if len(maps) > MAX_LISTED_FILES:
        lines.append(f"  and {len(maps) - MAX_LISTED_FILES} more\n")
    return "".join(lines)


def format_subjects(maps: Iterable[PreparedMap], limit: int = 12) -> str:
    """List the distinct subjects of `maps`.

    Parameters
    ----------
    limit
        The number of subjects to name. The remainder is only counted.
    """
    return format_list(dict.fromkeys(prepared.participant_id for prepared in maps), limit)


def format_exclusion(subjects: Iterable[str]) -> str:
    """Return the remedy clause that excludes `subjects`.

    Parameters
    ----------
    subjects
        Participant ids, which may be repeated.
    """
    names = format_list(dict.fromkeys(subjects), MAX_LISTED_SUBJECTS)
    return f"leave out {names} (list the other subjects after --participant-label)"
