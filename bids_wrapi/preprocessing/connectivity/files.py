"""Each run's connectome file. Its name has the fingerprint of all that it is computed from."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from bids_wrapi.array_types import Floats
from bids_wrapi.dataset.index import MapFile
from bids_wrapi.dataset.inheritance import parse_name_entities
from bids_wrapi.derivatives.files import write_cells
from bids_wrapi.io.atomic import write_json
from bids_wrapi.io.naming import get_subject_directory_name, get_subject_prefix, to_label

_ENTITIES = ("ses", "task", "acq", "dir", "run", "seg", "atlas")


class ConnectomeSidecar(msgspec.Struct, rename="pascal", omit_defaults=True):
    """The schema of `*_connectome.json`.

    Attributes
    ----------
    sources, source_fingerprint
        The input files, and a hash of their content, the options and the program version.
    volume_count, censored_volume_count
        None if the source is a matrix.
    missing_regions
        Those that are flat, lack values or are not covered.
    atlas, confounds, high_pass_frequency, max_displacement
        How the time series were extracted from BOLD and denoised; the units are Hz and mm.
    """

    sources: list[str]
    source_fingerprint: str
    volume_count: int | None = None
    censored_volume_count: int | None = None
    missing_regions: list[str] = []
    atlas: str = ""
    confounds: list[str] = []
    high_pass_frequency: float = 0.0
    max_displacement: float = 0.0


def get_connectome_path(output_dir: Path, file: MapFile, fingerprint: str) -> Path:
    """Return the path of the connectome of the time series `file`.

    Returns
    -------
    path
        It is no `relmat.tsv`, or a rerun that searches `output_dir` would take it for an input.
    """
    entities = parse_name_entities(file.path.name)
    parts = {key: f"{key}-{to_label(entities[key])[:20]}" for key in _ENTITIES if key in entities}
    stem = "_".join([get_subject_prefix(file.subject), *parts.values(), f"source-{fingerprint}"])
    directory = output_dir / get_subject_directory_name(file.subject) / parts.get("ses", "")
    return directory / "func" / f"{stem}_connectome.tsv"


def write_connectome(
    path: Path, names: Sequence[str], matrix: Floats, sidecar: ConnectomeSidecar
) -> None:
    """Write a correlation matrix, and then the sidecar that marks it as complete.

    Parameters
    ----------
    matrix : shape (n_regions, n_regions)
        The regions whose rows are NaN become the sidecar's `missing_regions`.
    """
    is_missing = np.isnan(matrix).all(axis=1)
    sidecar = msgspec.structs.replace(sidecar, missing_regions=np.array(names)[is_missing].tolist())
    write_cells(path, pd.DataFrame(matrix, columns=list(names)))
    write_json(path.with_suffix(".json"), msgspec.to_builtins(sidecar))


def read_sidecar(path: Path) -> ConnectomeSidecar | None:
    """Read the sidecar of the connectome `path`.

    Returns
    -------
    sidecar
        None if either file is missing, or if the sidecar is invalid.
    """
    try:
        content = path.with_suffix(".json").read_bytes()
        return msgspec.json.decode(content, type=ConnectomeSidecar) if path.is_file() else None
    except (OSError, ValueError, msgspec.DecodeError):
        return None
