"""Labels and fingerprints for BIDS file names."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

_HEMISPHERE = re.compile(
    r"(?<=hemi-)[LR](?![A-Za-z0-9])|(?<![A-Za-z0-9])(?:[lr](?=h[._])|[LR](?=\.))"
)


def to_label(text: str) -> str:
    """Convert text to a BIDS label.

    Returns
    -------
    label
        Up to 60 ASCII letters and digits, with accents removed. It may be empty.
    """
    return re.sub(r"[^A-Za-z0-9]", "", unicodedata.normalize("NFKD", text))[:60]


def get_subject_directory_name(participant_id: str) -> str:
    """Return `sub-<label>`.

    Parameters
    ----------
    participant_id
        With or without `sub-`. IDs that differ only in punctuation share a directory.
    """
    return "sub-" + (to_label(participant_id.removeprefix("sub-")) or "x")


def get_subject_prefix(participant_id: str) -> str:
    """Return a file name prefix that is unique to a subject.

    Parameters
    ----------
    participant_id
        If it differs from its directory's name, the prefix gets an `id-<fingerprint>` entity.
    """
    directory = get_subject_directory_name(participant_id)
    if directory == participant_id:
        return directory
    return f"{directory}_id-{compute_fingerprint(participant_id, length=8)}"


def find_hemisphere_pair(path: Path) -> list[Path]:
    """Derive the paths of both hemispheres from the path of either.

    Returns
    -------
    paths
        Left and right, which need not exist. Empty if the file name has no hemisphere.
    """
    match = _HEMISPHERE.search(path.name)
    if match is None:
        return []
    sides = "LR" if match[0].isupper() else "lr"
    return [path.with_name(_HEMISPHERE.sub(side, path.name, count=1)) for side in sides]


def compute_fingerprint(*parts: object, length: int = 16) -> str:
    """Return a truncated SHA-256 digest.

    Parameters
    ----------
    *parts
        An array is hashed by its bytes, and any other object by its `repr`.
    length
        The number of hexadecimal digits.
    """
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part).encode())
    return digest.hexdigest()[:length]


def make_unique_labels(texts: Iterable[str]) -> list[str]:
    """Convert texts to labels that are distinct even on a case-insensitive file system.

    Returns
    -------
    labels
        One per text, in order. Duplicates get the suffixes x2, x3 and so on.
    """
    labels: dict[str, str] = {}
    for text in texts:
        base = to_label(text) or "x"
        label = base
        copy_number = 1
        while label.casefold() in labels:
            copy_number += 1
            label = f"{base}x{copy_number}"
        labels[label.casefold()] = label
    return list(labels.values())
