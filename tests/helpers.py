import json
import os
import subprocess
import sysconfig
from pathlib import Path

import nibabel as nib
import pandas as pd


def read_tsv(path):
    return pd.read_csv(path, sep="\t", keep_default_na=False, na_values=["n/a"])


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def edit_participants(study, transform):
    path = study / "participants.tsv"
    transform(pd.read_csv(path, sep="\t", dtype=str)).to_csv(path, sep="\t", index=False)


def get_map_path(study, number):
    """Return the subject's gray-matter map, or any other map if there is none."""
    return min(
        study.glob(f"sub-{number:03d}/anat/*.nii.gz"), key=lambda path: "-GM_" not in path.name
    )


def edit_map(path, transform, to=None):
    image = nib.load(path)
    nib.save(nib.Nifti1Image(transform(image.get_fdata()).astype("f4"), image.affine), to or path)


def collect_validator_errors(directory, cache_directory):
    command = [
        Path(sysconfig.get_path("scripts")) / "bids-validator-deno",
        directory,
        "--format",
        "json",
    ]
    environment = os.environ | {
        "DENO_NO_UPDATE_CHECK": "1",
        "DENO_DIR": str(cache_directory / "deno"),
    }
    process = subprocess.run(
        [*command, "--max-rows", "-1"], env=environment, capture_output=True, check=False
    )
    return [
        issue
        for issue in json.loads(process.stdout)["issues"]["issues"]
        if issue["severity"] == "error"
    ]


def read_directory(directory):
    """Return the bytes of every file, keyed by relative path."""
    return {
        path.relative_to(directory).as_posix(): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
