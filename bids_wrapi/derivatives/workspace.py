"""The lock on an analysis's name, and its work directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bids_wrapi.errors import CannotWriteError, DataError
from bids_wrapi.io.atomic import translate_write_errors
from bids_wrapi.io.naming import compute_fingerprint


@contextmanager
def lock_analysis(output_dir: Path, name: str) -> Iterator[None]:
    """Hold a re-entrant file lock on an analysis's name, or raise CannotWriteError.

    The operating system releases the lock of a killed process.

    Parameters
    ----------
    output_dir
        The derivative's root, which holds the lock file.
    name
        The analysis's name.
    """
    path = output_dir / f".{name}.lock"
    with translate_write_errors(output_dir):
        lock = FileLock(path, timeout=0, is_singleton=True)
        try:
            lock.acquire()
        except Timeout as error:
            raise CannotWriteError(
                f"Another run is writing the analysis {name} to {output_dir}.\n"
                "Wait for it, or choose another --name."
            ) from error
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):
                path.unlink()
        lock.release()


@contextmanager
def open_work_directory(parent: Path, output_dir: Path, name: str, key: str) -> Iterator[Path]:
    """Lock an analysis, and yield the directory for its checkpoints and feature stores.

    The directory is deleted after success or a `DataError`. After any other failure it remains,
    so that the next run can resume.

    Parameters
    ----------
    parent
        The directory in which to create it.
    output_dir, name
        They identify the analysis.
    key
        A fingerprint of the inputs and options. The analysis's directories with another key are
        deleted.
    """
    prefix = f".work-{compute_fingerprint(output_dir.resolve(), name)}-"
    directory = parent / (prefix + key)
    with lock_analysis(output_dir, name):
        with translate_write_errors(parent):
            for previous in parent.glob(f"{prefix}*"):
                if previous != directory or not _is_owned_by_user(previous):
                    shutil.rmtree(previous)
            for scratch_directory in directory.glob(".scratch-*"):
                shutil.rmtree(scratch_directory)
            directory.mkdir(0o700, parents=True, exist_ok=True)
        try:
            yield directory
        except DataError:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        shutil.rmtree(directory, ignore_errors=True)


def _is_owned_by_user(directory: Path) -> bool:
    """Return whether this user owns `directory`; loading another's pickles could execute code."""
    return not hasattr(os, "geteuid") or directory.lstat().st_uid == os.geteuid()
