"""Time and peak memory, of a call or of a command, on Linux."""

import re
import subprocess
import time
from pathlib import Path
from typing import Any, NamedTuple


class Measurement(NamedTuple):
    """A result, with the wall time and the peak memory of its computation."""

    result: Any
    seconds: float
    megabytes: float


def measure(function, *arguments):
    """Measure a call; the memory is what it added to the process's."""
    Path("/proc/self/clear_refs").write_text("5")  # restarts the peak
    before, start = _read_peak_mb(), time.perf_counter()
    result = function(*arguments)
    return Measurement(result, time.perf_counter() - start, _read_peak_mb() - before)


def _read_peak_mb():
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure_command(*command):
    """Measure a command through GNU time, since a child's peak memory would start at ours."""
    start = time.perf_counter()
    process = subprocess.run(
        ["/usr/bin/time", "-f", "%M", *map(str, command)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    kilobytes = int(process.stderr.split()[-1])
    return Measurement(
        process.stdout + process.stderr, time.perf_counter() - start, kilobytes / 1024
    )


def start_table(*columns):
    """Print the header of a Markdown table."""
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    """Print a row of a Markdown table."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def start_comparison():
    """Print the header for `print_comparison`."""
    start_table("work", "ours", "peer", "ratio", "MB", "difference")


def print_comparison(title, ours, peer_seconds, difference):
    """Print one row. A numeric `difference`, relative to the results' range, must be small."""
    if not isinstance(difference, str):
        assert difference < 1e-3, f"{title}: the answers differ by {difference:.2g}"
        difference = f"{difference:.0e}"
    ratio = peer_seconds / ours.seconds
    times = f"{ours.seconds:.2f} s", f"{peer_seconds:,.{2 if peer_seconds < 10 else 0}f} s"
    ratio_text = f"{ratio:,.0f}" if ratio >= 10 else f"{ratio:.2g}"
    print_row(title, *times, ratio_text, f"{max(ours.megabytes, 0):.0f}", difference)
