"""Write the fixtures in acd0f77/. It runs against commit acd0f77 only: see README.md."""

import shutil
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nibabel import cifti2

from bids_wrapi.cli.main import main
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.layouts import write_cohort

SUBJECTS = [f"sub-{index:02d}" for index in range(1, 41)]
TRAINING_SUBJECTS, NEW_SUBJECTS = SUBJECTS[:28], SUBJECTS[28:]
VOLUME, TABLE = "--feature x:suffix=statmap", "--feature x:measures.tsv"
MODELS = {
    "volume": f"{VOLUME} --target age --smoothing 20",
    "surface": "--feature x:suffix=thickness --target diagnosis",
    "table": f"{TABLE} --target age --site site",
    "connectome": "--feature x:suffix=relmat --target diagnosis --machine gp",
    "combat": f"{VOLUME} --target age --site site --harmonize combat --confounds sex",
    "combat_classes": f"{TABLE} --target diagnosis --site site --harmonize combat",
    "site_means": f"{TABLE} --target diagnosis --site site --harmonize mean --machine lda",
    "confounds": f"{TABLE} --target diagnosis --confounds age sex",
}


def write_study(root):
    rng, anatomy = np.random.default_rng(0), load_anatomy(20)
    age, index = rng.uniform(20, 80, 40).round(1), np.arange(40)
    is_patient, site = index // 2 % 2, index % 2
    causes = np.column_stack([(age - 50) / 25, is_patient, site])
    values = 5 + causes @ rng.normal(size=(3, len(anatomy.voxels)))
    values = (values + rng.normal(size=values.shape)).astype("f4")
    left, right = (
        cifti2.BrainModelAxis.from_surface(np.arange(2, 20), 20, f"Cortex{side}")
        for side in ("Left", "Right")
    )
    for subject, row in zip(SUBJECTS, values, strict=True):
        prefix = root / subject / "anat" / subject
        prefix.parent.mkdir(parents=True)
        volume = np.zeros(anatomy.grid.size, "f4")
        volume[anatomy.voxels] = row
        nib.save(anatomy.grid.to_image(volume), f"{prefix}_statmap.nii.gz")
        surface = cifti2.Cifti2Image(row[None, :36], (cifti2.ScalarAxis(["x"]), left + right))
        nib.save(surface, f"{prefix}_space-fsLR_thickness.dscalar.nii")
        matrix = np.zeros((6, 6))
        matrix[np.triu_indices(6, 1)] = np.tanh((row[:15] - 5) / 4)
        table = pd.DataFrame(matrix + matrix.T + np.eye(6)).add_prefix("node").round(3)
        table.to_csv(f"{prefix}_seg-x_relmat.tsv", sep="\t", index=False)
    variables = {
        "age": age,
        "sex": rng.choice(["F", "M"], 40),
        "diagnosis": np.where(is_patient, "patient", "control"),
        "site": np.where(site, "B", "A"),
    }
    subjects = pd.Index(SUBJECTS, name="participant_id")
    pd.DataFrame(variables, subjects).to_csv(root / "participants.tsv", sep="\t")
    measures = pd.DataFrame(values[:, :12], subjects).add_prefix("roi").round(3)
    measures.to_csv(root / "measures.tsv", sep="\t")


def run_group(bids_dir, name, options, subjects):
    common = ["--name", name, "--n-permutations", "19", "--no-report", "--participant-label"]
    assert main([str(bids_dir), "output", "group", *options.split(), *common, *subjects]) == 0
    return Path("output/group", name)


def store_model(destination, bids_dir, name, options, training_subjects, new_subjects):
    fitted = run_group(bids_dir, name, f"{options} --cv kfold:4", training_subjects)
    applied = run_group(bids_dir, f"applied_{name}", f"--apply {fitted}", new_subjects)
    directory = destination / "models" / name
    directory.mkdir(parents=True)
    for path in [*fitted.glob("desc-all_model.*"), applied / "desc-applied_predictions.tsv"]:
        shutil.copy(path, directory)


def copy_dataset(source, destination, excluded_subjects):
    shutil.copytree(source, destination / source, ignore=shutil.ignore_patterns(*excluded_subjects))


if __name__ == "__main__":
    destination, study, shoot = Path(sys.argv[1]), Path("study"), Path("shoot")
    write_study(study)
    for name, options in MODELS.items():
        store_model(destination, study, name, options, TRAINING_SUBJECTS, NEW_SUBJECTS)
    copy_dataset(study, destination, TRAINING_SUBJECTS)
    shutil.copytree("output/group/table", destination / "analysis")

    (destination / "summaries").mkdir()
    for site in "AB":
        options = f"{VOLUME} --target age --select site={site}"
        directory = run_group(study, site, options, TRAINING_SUBJECTS)
        shutil.copy(directory / "desc-all_summary.json", destination / f"summaries/{site}.json")
    from bids_wrapi.cli.compare import main as compare_main

    summaries = [str(destination / f"summaries/{site}.json") for site in "AB"]
    assert compare_main(["output", *summaries, "--no-report"]) == 0
    shutil.copy("output/group/comparison/atlas-AAL_comparisons.tsv", destination / "summaries")

    write_cohort(shoot, "shoot", load_anatomy(20), n_subjects=12, seed=0)
    scans = [f"sub-{index:03d}" for index in range(1, 13)]
    options = "--morphometry momentum --target age"
    store_model(destination, shoot, "momentum", options, scans[:10], scans[10:])
    copy_dataset(shoot, destination, scans[:10])
