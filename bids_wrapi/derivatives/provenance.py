"""The content of provenance.json."""

import hashlib
import platform
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from bids_wrapi import __version__
from bids_wrapi.config import Settings
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.derivatives.schemas import ExclusionRecord, InputRecord, ProvenanceRecord
from bids_wrapi.features.prepared import PreparedMap

LIBRARIES = ("numpy", "scipy", "numba", "nibabel", "pandas", "pybids")


def get_versions() -> dict[str, str]:
    """Return the versions of the software that determines the results.

    Returns
    -------
    versions
        By name: bids_wrapi, Python and the numerical libraries.
    """
    versions = {"bids_wrapi": __version__, "python": platform.python_version()}
    return versions | {name: version(name) for name in LIBRARIES}


def build_provenance(
    bids_dir: Path,
    settings: Settings,
    samples: Samples,
    maps: Iterable[PreparedMap],
    other_files: Iterable[Path | None],
    **extra_entries: Any,
) -> dict[str, Any]:
    """Build the content of provenance.json.

    Parameters
    ----------
    bids_dir
        Inputs inside it are recorded by their relative path.
    settings, samples
        The analysis's options and samples.
    maps
        The maps that were read. Those held in memory have no file, and are skipped.
    other_files
        Further inputs to checksum. None is skipped.
    **extra_entries
        The keys that only this kind of run has.
    """

    def format_path(path: Path) -> str:
        return (path.relative_to(bids_dir) if path.is_relative_to(bids_dir) else path).as_posix()

    files = [*samples.tables_read, settings.bids_filter_file, *other_files]
    inputs = [InputRecord(format_path(path), _hash_file(path)) for path in files if path]
    for prepared in maps:
        if prepared.in_memory is None:
            checksum = prepared.checksum or _hash_file(prepared.source)
            volume = None if prepared.volume is None else str(prepared.volume)
            inputs.append(InputRecord(format_path(prepared.source), checksum, volume))
    excluded = [ExclusionRecord(entry.participant_id, entry.reason) for entry in samples.excluded]
    record = ProvenanceRecord(get_versions(), settings.seed, str(bids_dir), excluded, inputs)
    return extra_entries | msgspec.to_builtins(record)


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
