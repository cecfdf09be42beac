"""The names and the sidecar of a run's first-level derivatives."""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bids_wrapi.dataset.index import MapFile, get_relative_parts
from bids_wrapi.errors import make_read_error
from bids_wrapi.io.naming import (
    compute_fingerprint,
    find_hemisphere_pair,
    get_subject_directory_name,
    get_subject_prefix,
    make_unique_labels,
    to_label,
)
from bids_wrapi.preprocessing.glm.series import get_map_extension

# A BOLD file is identified by this many bytes at each end; see `compute_file_signature`.
SIGNATURE_BYTES = 2**20
_ENTITY = re.compile(r"_([a-zA-Z]+)-([^_.]+)")
_MAP_ENDING = re.compile(r"_contrast-[A-Za-z0-9]+_stat-effect_statmap\..*$")


class RunRecord(msgspec.Struct, rename="pascal"):
    """The schema of `*_design.json`, which is written last and marks a complete run.

    Attributes
    ----------
    source_fingerprint, bold_signature
        Hashes of all inputs with the model and the version, and of the BOLD file alone.
    sources
    repetition_time, start_time
        In seconds.
    volume_count, non_steady_count, high_motion_count
    mean_displacement, max_displacement
        Framewise displacement in mm; None if it is unknown.
    conditions, confounds, hrfs
        The names of the event regressors, the confound regressors and the HRFs.
    task_column_count
        The number of leading columns of the design that contrasts can weight.
    contrasts
        By map name, the weights of the columns.
    units
        Those of the maps; empty until the run is fitted.
    notes
        Sentences without the final period.
    """

    source_fingerprint: str
    bold_signature: str
    sources: list[str]
    repetition_time: float
    start_time: float
    volume_count: int
    non_steady_count: int
    high_motion_count: int
    mean_displacement: float | None
    max_displacement: float | None
    conditions: list[str]
    confounds: list[str]
    hrfs: list[str]
    task_column_count: int = 0
    contrasts: dict[str, dict[str, float]] = {}
    units: str = ""
    notes: list[str] = []

    @property
    def high_motion_fraction(self) -> float:
        """The fraction of the steady-state volumes that is censored for motion."""
        return self.high_motion_count / max(self.volume_count - self.non_steady_count, 1)


@dataclass(frozen=True)
class RunOutputs:
    """The paths of one run's derivatives, which all start with `prefix`."""

    prefix: Path

    @classmethod
    def from_bold(
        cls, file: MapFile, model_fingerprint: str, bids_dir: Path, output_dir: Path
    ) -> "RunOutputs":
        """Name the outputs by the BOLD file's entities, with a hash as `desc`.

        The hash covers the model and the source's pipeline, so that analyses never overwrite each
        other's maps.
        """
        participant_id = f"sub-{file.subject}"
        entities = {"ses": file.variables.get("session", "")}
        entities |= dict(_ENTITY.findall(file.path.name.partition(participant_id)[2]))
        directories = get_relative_parts(file.path, bids_dir)[:-1]
        pipeline = [name for name in directories if not name.startswith(("sub-", "ses-"))]
        source = pipeline, entities.pop("desc", ""), get_map_extension(file.path)
        entities["desc"] = compute_fingerprint(model_fingerprint, source, length=8)
        parts = {key: f"{key}-{_to_entity_label(text)}" for key, text in entities.items() if text}
        directory = output_dir / get_subject_directory_name(participant_id) / parts.get("ses", "")
        name = "_".join([get_subject_prefix(participant_id), *parts.values()])
        return cls(directory / "func" / name)

    @classmethod
    def from_map(cls, path: Path) -> "RunOutputs":
        """Return the outputs to which an effect map belongs."""
        return cls(path.with_name(_MAP_ENDING.sub("", path.name)))

    @property
    def name(self) -> str:
        """The run's subject and entities, without those of the output space, for messages."""
        return re.sub(r"_(hemi|space|cohort|res|den|desc)-[^_]+", "", self.prefix.name)

    def get_design_path(self, extension: str) -> Path:
        """Return the path of the design's `.tsv`, `.json` or `.png` file."""
        return Path(f"{self.prefix}_design{extension}")

    def get_map_paths(self, names: Iterable[str], extension: str) -> dict[str, Path]:
        """Return the path of each map by name, given the names of all the run's maps."""
        names = sorted(names)
        return {
            name: Path(f"{self.prefix}_contrast-{label}_stat-effect_statmap{extension}")
            for name, label in zip(names, make_unique_labels(names), strict=True)
        }

    def read_record(self) -> RunRecord | None:
        """Return the run's sidecar, or None if it is missing or invalid."""
        try:
            return msgspec.json.decode(self.get_design_path(".json").read_bytes(), type=RunRecord)
        except (OSError, ValueError, msgspec.DecodeError):
            return None


def list_map_parts(path: Path) -> list[Path]:
    """Return the files of a map or a time series: both hemispheres if it is GIFTI.

    Parameters
    ----------
    path
        The file, or either hemisphere.
    """
    return (find_hemisphere_pair(path) if path.suffix == ".gii" else []) or [path]


def compute_file_signature(path: Path, is_series: bool = False) -> str:
    """Hash a file's content.

    Parameters
    ----------
    is_series
        Whether to hash only both ends of a large file, which is too slow to read on every rerun.
        A gzip file ends with the CRC of all its content. For any other, the modification time
        is included.
    """
    try:
        status = path.stat()
        if not is_series or status.st_size <= 2 * SIGNATURE_BYTES:
            return hashlib.sha256(path.read_bytes()).hexdigest()
        with path.open("rb") as file:
            digest = hashlib.sha256(file.read(SIGNATURE_BYTES))
            file.seek(-SIGNATURE_BYTES, os.SEEK_END)
            digest.update(file.read())
    except OSError as error:
        raise make_read_error(path, error) from error
    modified = None if path.suffix == ".gz" else status.st_mtime_ns
    return compute_fingerprint(digest.hexdigest(), status.st_size, modified, length=64)


def _to_entity_label(text: str) -> str:
    """Return `text` as a BIDS label, with a hash appended if it has other characters."""
    if re.fullmatch(r"[A-Za-z0-9+]+", text):
        return text
    return to_label(text) + compute_fingerprint(text, length=4)
