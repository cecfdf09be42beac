"""The first-level GLM of one 2 mm run, from its files to its maps, beside nilearn's."""

import argparse
import sys
import tempfile
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from isal import igzip

from benchmarks.measuring import measure_command, print_comparison, start_comparison

CONDITIONS = ("face", "house", "chair", "tool")
PREFIX = "sub-01/func/sub-01_task-objects"
BOLD = f"{PREFIX}_space-MNI152NLin2009cAsym_desc-preproc_bold.nii.gz"
MASK = f"{PREFIX}_space-MNI152NLin2009cAsym_desc-brain_mask.nii.gz"
EVENTS = f"{PREFIX}_events.tsv"
CONFOUNDS = f"{PREFIX}_desc-confounds_timeseries.tsv"


def write_run(root, voxel_mm, n_volumes):
    """Write one float32 run that, like fMRIPrep's, has noise outside its brain mask too."""
    from nilearn.datasets import load_mni152_brain_mask

    from bids_wrapi.derivatives.files import write_cells
    from bids_wrapi.io.atomic import write_json
    from bids_wrapi.simulation.bids import initialize_dataset
    from bids_wrapi.simulation.fmri import TaskStudy, simulate_run

    rng = np.random.default_rng(0)
    mask = load_mni152_brain_mask(resolution=voxel_mm)
    is_brain = mask.get_fdata().ravel("F") > 0
    patterns = {name: rng.normal(size=is_brain.sum()) for name in CONDITIONS}
    run = simulate_run(TaskStudy(n_volumes=n_volumes), patterns, rng)
    initialize_dataset(root, pd.DataFrame({"participant_id": ["sub-01"]}))
    write_json(root / "task-objects_bold.json", {"RepetitionTime": 2.0, "StartTime": 1.0})
    write_cells(root / EVENTS, run.events)
    write_cells(root / CONFOUNDS, run.confounds)
    mask.to_filename(root / MASK)
    header = nib.Nifti1Image(np.zeros((1, 1, 1, 1), "f4"), mask.affine).header
    header.set_data_shape((*mask.shape, n_volumes))
    with igzip.open(root / BOLD, "wb") as file:
        header.write_to(file)
        for values in run.series:
            volume = 50 * rng.random(len(is_brain), "f4")
            volume[is_brain] = values
            file.write(volume.tobytes())
    return mask.shape, int(is_brain.sum())


def fit_with_nilearn(root):
    """Fit the same design with FirstLevelModel, and write each condition's effect."""
    from nilearn.glm.first_level import FirstLevelModel

    events, confounds = (pd.read_csv(root / name, sep="\t") for name in (EVENTS, CONFOUNDS))
    model = FirstLevelModel(t_r=2.0, slice_time_ref=0.5, hrf_model="spm", mask_img=root / MASK)
    model.fit(root / BOLD, events, confounds.drop(columns="framewise_displacement"))
    for name in CONDITIONS:
        model.compute_contrast(name, output_type="effect_size").to_filename(root / f"{name}.nii.gz")


def main(voxel_mm, n_volumes):
    """Run both as commands, start-up included, and print their times and peak memory."""
    with tempfile.TemporaryDirectory() as directory:
        root, output = Path(directory, "bids"), Path(directory, "out")
        shape, n_voxels = write_run(root, voxel_mm, n_volumes)
        options = "participant", "--glm", "objects", "--nprocs", "1"
        ours = measure_command(sys.executable, "-m", "bids_wrapi", root, output, *options)
        peer = measure_command(sys.executable, "-m", "benchmarks.glm", "--peer", root)
        correlations = []
        for name in CONDITIONS:
            paths = next(output.rglob(f"*contrast-{name}_*.nii.gz")), root / f"{name}.nii.gz"
            maps = [nib.load(path).get_fdata().ravel() for path in paths]
            correlations.append(np.corrcoef(maps)[0, 1])
    assert min(correlations) > 0.999
    start_comparison()
    title = f"GLM, {'x'.join(map(str, shape))}, {n_voxels:,} voxels, {n_volumes} volumes"
    print_comparison(title, ours, peer.seconds, f"r = {min(correlations):.6f}")
    print(f"\nnilearn's peak memory: {peer.megabytes:,.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--voxel-mm", type=int, default=2)
    parser.add_argument("--volumes", type=int, default=300)
    parser.add_argument("--peer", type=Path, help="only run nilearn, on this dataset")
    arguments = parser.parse_args()
    if arguments.peer:
        fit_with_nilearn(arguments.peer)
    else:
        main(arguments.voxel_mm, arguments.volumes)
