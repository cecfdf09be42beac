"""On-disk checkpoints of completed tasks, used to resume an interrupted run."""

import pickle
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from bids_wrapi.io.atomic import write_atomically
from bids_wrapi.io.naming import compute_fingerprint

Result = TypeVar("Result")
# Identifies a task, as in ("cross_validate", model_label, task_index). It holds no display text.
CheckpointKey: TypeAlias = tuple[str | int, ...]

# A result is saved only if computing it was slow, both absolutely and relative to its size.
MIN_CHECKPOINT_SECONDS = 0.02
MAX_CHECKPOINT_BYTES_PER_SECOND = 30e6


@dataclass(frozen=True)
class CheckpointStore:
    """Pickled results by key, one file per key, prefixed by a CRC.

    Attributes
    ----------
    directory
        Must be private to the user, since its files are unpickled, and specific to one set of
        inputs and options, since keys are not.
    """

    directory: Path

    def count_files(self) -> int:
        """Count the checkpoint files."""
        return len(list(self.directory.glob("*.block")))

    def get_or_compute(self, key: CheckpointKey, compute: Callable[[], Result]) -> Result:
        """Return the checkpoint for `key`, or call `compute` and save its result if it was slow."""
        with suppress(OSError):
            return self._load(key)
        start = time.perf_counter()
        result = compute()
        seconds = time.perf_counter() - start
        max_bytes = MAX_CHECKPOINT_BYTES_PER_SECOND * seconds
        if seconds >= MIN_CHECKPOINT_SECONDS and _count_pickled_bytes(result) <= max_bytes:
            self._save(key, result)
        return result

    def get_or_compute_final(
        self, get_key: Callable[[], CheckpointKey], compute: Callable[[], Result]
    ) -> Result:
        """Load the final result, or compute and save it and delete all other checkpoints.

        Parameters
        ----------
        get_key
            Describes the state that `compute` changes, such as its output files. The result is
            saved under the key after computing, so it is reused only while that state lasts.
        compute
            Called if there is no valid checkpoint for the current key.
        """
        key = get_key()
        with suppress(OSError):
            return self._load(key)
        result = compute()
        final_path = self._save(get_key(), result)
        for path in set(self.directory.glob("*.block")) - {final_path}:
            path.unlink()
        return result

    def _get_path(self, key: CheckpointKey) -> Path:
        return self.directory / f"{compute_fingerprint(repr(key))}.block"

    def _load(self, key: CheckpointKey) -> Any:
        """Return the checkpoint for `key`; raise OSError if it is missing or fails its CRC."""
        content = memoryview(self._get_path(key).read_bytes())
        if content[:4] != zlib.crc32(content[4:]).to_bytes(4):  # possible after a power failure
            raise OSError(f"The checkpoint for {key!r} is corrupt.")
        return pickle.loads(content[4:])

    def _save(self, key: CheckpointKey, result: object) -> Path:
        """Write `result` atomically as the checkpoint for `key`, and return its path."""
        content = pickle.dumps(result, protocol=5)
        with write_atomically(self._get_path(key)) as temporary, temporary.open("wb") as file:
            file.writelines([zlib.crc32(content).to_bytes(4), content])
        return self._get_path(key)


def _count_pickled_bytes(result: object) -> int:
    """Return the size of the pickle of `result`, without copying its arrays."""
    buffers: list[pickle.PickleBuffer] = []
    in_band = pickle.dumps(result, protocol=5, buffer_callback=buffers.append)
    return len(in_band) + sum(memoryview(buffer).nbytes for buffer in buffers)
