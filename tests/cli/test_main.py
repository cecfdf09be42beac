"""The argument parser of the main command."""

import io
import subprocess
import sys
from contextlib import redirect_stdout

from bids_wrapi.cli.main import main


def test_build_parser_imports_no_numerical_library():
    script = (
        "import sys; from bids_wrapi.cli.main import build_parser; "
        "build_parser().format_help(); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "bids_wrapi.config.options" in modules
    assert {"numpy", "pandas", "numba"}.isdisjoint(modules)


def test_main_prints_to_a_stream_without_an_encoding(pristine_study, tmp_path):
    with redirect_stdout(io.StringIO()) as stdout:
        assert main([str(pristine_study), str(tmp_path), "group"]) == 0
    assert "--target" in stdout.getvalue()
