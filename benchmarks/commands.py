"""Each feature through the command and the Python API, on a small study and a larger one."""

import argparse
import json
import re
import shlex
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import (
    measure,
    measure_command,
    print_comparison,
    print_row,
    start_comparison,
    start_table,
)
from benchmarks.studies import write_study
from bids_wrapi import api
from bids_wrapi.cli.main import build_parser
from bids_wrapi.config.options import OPTIONS

COMMAND = (sys.executable, "-m", "bids_wrapi")
SIZES = {"small": (30, 3, 50_000, 2), "large": (400, 3, 50_000, 4)}
FEATURES = [
    "--target age",
    "--target older",
    "--target older --machine lda --smoothing 0 8",
    "--target older --svm-c 0.1 1 --n-permutations 199",
    "--target age --site site --confounds sex",
    "--target age --harmonize combat --cv site",
    "--target age --machine rvm --n-permutations 19",
    "--target older --machine gp --n-permutations 19",
    "--target age --machine mkl --cv kfold:5 --n-permutations 3",
]


def compare_with_script(data, directory):
    """Time the pain analysis, against pain_script.py."""
    options = "--target", "contrast", "--classes", "heat", "warmth", "--no-report"
    ours = min(
        (
            measure_command(*COMMAND, data / "pain", directory / f"{n}", "group", *options)
            for n in "ab"
        ),
        key=lambda run: run.seconds,
    )
    peer = measure_command(
        sys.executable, Path(__file__).with_name("pain_script.py"), data / "pain"
    )
    expected, actual = (
        json.loads(peer.result.splitlines()[0]),
        api.read_analysis(directory / "a/group/contrast"),
    )
    percent = actual.regions().sort_values("index")["percent"]
    difference = max(
        np.abs(percent / expected["percent"] - 1).max(),
        abs(actual.metrics()["value"][0] - expected["auc"]),
    )
    start_comparison()
    print_comparison(
        f"the pain analysis; a script, which takes {peer.megabytes:.0f} MB",
        ours,
        peer.seconds,
        difference,
    )
    plain = measure_command(
        *COMMAND, data / "pain", directory / "c", "group", *options, "--localize", "none"
    )
    print(f"\nWith --localize none: {plain.seconds:.2f} s.")
    print(f"--help: {measure_command(*COMMAND, '--help').seconds:.2f} s.\n")


def time_features(directory, only):
    """Time the command, its dry run, and the API (in this process, so without imports)."""
    start_table("options", "subjects", "command", "API", "dry run's time", "MB", "dry run's MB")
    for number, text in enumerate(line for line in FEATURES if only in line):
        for size, shape in SIZES.items():
            study, out = directory / size, directory / f"{size}{number}"
            options = [*shlex.split(text), "--feature", write_study(study, *shape), "--no-report"]
            dry = measure_command(*COMMAND, study, out / "dry", "group", *options, "--dry-run")
            shell = measure_command(*COMMAND, study, out / "shell", "group", *options)
            given = vars(build_parser().parse_args(["in", "out", "group", *options]))
            given = {name: value for name, value in given.items() if name in OPTIONS}
            python = measure(lambda s=study, o=out, g=given: api.analyse(s, o / "api", **g))
            (written,) = (out / "shell/group").glob("*/provenance.json")
            assert python.result.metrics().equals(api.read_analysis(written.parent).metrics())
            time, memory = re.search(
                r"about (.*) on .*\nMemory: up to (.*) MB", dry.result
            ).groups()
            times = f"{shell.seconds:.1f} s", f"{python.seconds:.1f} s", time
            print_row(f"`{text}`", shape[0], *times, f"{shell.megabytes:,.0f}", memory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with pain/")
    parser.add_argument("--only", default="", help="pain, or the options that have this in them")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.only in ("", "pain"):
            compare_with_script(arguments.data, Path(scratch))
        if arguments.only != "pain":
            time_features(Path(scratch), arguments.only)
