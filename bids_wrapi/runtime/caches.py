"""The precompiled numba functions and the matplotlib font list that the container image ships."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

from bids_wrapi.io.atomic import translate_write_errors

SHIPPED_DIRECTORY = Path(sys.prefix) / "bids_wrapi-caches"


def configure_shipped_caches() -> None:
    """Point numba and matplotlib at the shipped caches, if there are any.

    This sets environment variables, so it must be called before either library is imported.
    Read-only caches are copied to a temporary directory that is removed at exit.
    """
    if not SHIPPED_DIRECTORY.is_dir():
        return
    from llvmlite.binding import get_host_cpu_features

    # numba's cache is specific to the CPU model, unless a generic target is selected.
    features = get_host_cpu_features()
    if all(features.get(name) for name in ("avx2", "fma", "bmi2")):
        os.environ.update(NUMBA_CPU_NAME="x86-64-v3", NUMBA_CPU_FEATURES="")
    elif features.get("neon"):
        os.environ.update(NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="")

    directory = SHIPPED_DIRECTORY
    if not os.access(SHIPPED_DIRECTORY, os.W_OK):  # both libraries ignore a read-only cache
        with translate_write_errors(Path(os.environ.get("TMPDIR", "/tmp"))):
            directory = Path(tempfile.mkdtemp(prefix="bids_wrapi-")) / "caches"
            atexit.register(shutil.rmtree, directory.parent, ignore_errors=True)
            shutil.copytree(SHIPPED_DIRECTORY, directory)
    os.environ["NUMBA_CACHE_DIR"] = str(directory / "numba")
    os.environ["MPLCONFIGDIR"] = str(directory / "fonts")
