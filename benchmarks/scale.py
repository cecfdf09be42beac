"""Large studies through the command, and how time and memory grow."""

import argparse
import math
import shutil
from pathlib import Path

from benchmarks.commands import COMMAND
from benchmarks.measuring import measure_command, print_row, start_table
from benchmarks.studies import write_study

RIDGE = ("--machine", "ridge", "--cv", "kfold:10", "--no-report")


def run_study(directory, shape, *options, **form):
    """Measure the command on a study, which is cached in `directory` along with its log."""
    study = directory / "-".join(map(str, shape))
    options = "--target", "age", "--feature", write_study(study, *shape, **form), *options
    try:
        measured = measure_command(*COMMAND, study, directory / "out", "group", *options)
    finally:
        shutil.rmtree(directory / "out", ignore_errors=True)
    (directory / f"{study.name}.log").write_text(measured.result)
    return measured


def print_measurement(title, measured):
    """Print one row of the table."""
    print_row(title, f"{measured.seconds:,.0f} s", f"{measured.megabytes:,.0f}")


def time_paper(directory):
    """Time a study of the size in Schrouff et al. (2013)."""
    options = "--machine", "rvm", "--site", "site", "--mask", "mask.nii.gz"
    print_measurement(
        "the paper's study", run_study(directory, (108, 1.5, 480_000, 2), *options, components=2)
    )


def time_wide(directory):
    """Time a study with many voxels, under a memory limit."""
    print_measurement("2,000 by 480,000", run_study(directory, (2000, 1.5, 480_000), "--mem", "2G"))


def time_tall(directory):
    """Time a study with many subjects."""
    print_measurement("10,000 by 20,000", run_study(directory, (10_000, 4, 20_000), *RIDGE))


def time_growth(directory):
    """Estimate the exponents of time and memory; start-up costs bias them downwards."""
    base = run_study(directory, (300, 3, 48_000), *RIDGE)
    print_measurement("300 by 48,000", base)
    for title, shape, options in (
        ("voxels", (300, 1.5, 480_000), ()),
        ("permutations", (300, 3, 48_000), ("--n-permutations", "10000")),
        ("subjects", (3000, 3, 48_000), ()),
    ):
        grown = run_study(directory, shape, *RIDGE, *options)
        time, memory = (math.log10(b / a) for a, b in zip(base[1:], grown[1:], strict=True))
        print_measurement(f"ten times the {title}: powers {time:.2f} and {memory:.2f}", grown)


if __name__ == "__main__":
    studies = {
        study.__name__.removeprefix("time_"): study
        for study in (time_paper, time_wide, time_tall, time_growth)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="with 20 GB free")
    parser.add_argument("--only", choices=studies, nargs="+", default=list(studies))
    arguments = parser.parse_args()
    start_table("study", "time", "MB")
    for name in arguments.only:
        studies[name](arguments.directory)
