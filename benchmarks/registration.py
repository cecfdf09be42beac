"""Segmentation and registration of raw scans, beside N4, Atropos, greedy and SyN.

    python -m benchmarks.registration IXI_DIR PEER_PYTHON WORK_DIR

IXI_DIR has raw scans, and their labels in derivatives/dlmuse. PEER_PYTHON is the interpreter of an
environment with antspyx and picsl-greedy. Everything runs on one thread, and is timed in CPU
seconds. The parameters were tuned on the first 40 subjects, so this takes the last ones.
"""

import argparse
import itertools
import json
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
from nilearn.image import resample_img

from benchmarks.measuring import measure_command, print_row, start_table
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.spaces.deformation import read_deformation
from bids_wrapi.spaces.interpolation import apply_affine

# MUSE's labels. The brain stem and the ventral diencephalon count as white matter.
WHITE_LABELS = [35, 40, 41, 61, 62, 69, *range(81, 96)]
CSF_LABELS = [1, 4, 11, 46, 49, 50, 51, 52]


def read_volume(path):
    return np.asarray(nib.load(path).dataobj)


def compute_tissue_dice(is_gray, is_white, labels):
    expected_white = np.isin(labels, WHITE_LABELS)
    expected_gray = ~np.isin(labels, [0, *WHITE_LABELS, *CSF_LABELS])
    pairs = (is_gray, expected_gray), (is_white, expected_white)
    return [2 * np.sum(a & b) / (a.sum() + b.sum()) for a, b in pairs]


def compute_label_overlap(volumes):
    """Return Dice's coefficient, averaged over labels and over pairs of subjects."""
    means = []
    for a, b in itertools.combinations([volume.astype(int).ravel() for volume in volumes], 2):
        sizes = (np.bincount(a, minlength=256) + np.bincount(b, minlength=256))[1:]
        shared = np.bincount(a[a == b], minlength=256)[1:]
        means.append(np.mean(2 * shared[sizes > 0] / sizes[sizes > 0]))
    return np.mean(means)


def warp_labels(labels_path, transform_path):
    image = nib.load(labels_path)
    points = apply_affine(read_deformation(transform_path, None)[0], np.linalg.inv(image.affine))
    indices = np.rint(points).astype(int).clip(0, np.array(image.shape) - 1)
    return np.asarray(image.dataobj)[tuple(indices.T)]


def write_peer_template(directory, voxel_mm):
    template = mni.load_mni_template()
    csf = (template.brain - template.tissues.sum(axis=0)).clip(0)
    volumes = {
        "T1w": template.t1w,
        "GM": template.tissues[0],
        "WM": template.tissues[1],
        "CSF": csf,
    }
    directory.mkdir(parents=True, exist_ok=True)
    for name, values in volumes.items():
        nib.save(resample(mni.GRID.to_image(values), voxel_mm), directory / f"{name}.nii")


def resample(image, voxel_mm, interpolation="linear"):
    affine = image.affine @ np.diag([voxel_mm / 2] * 3 + [1])
    shape = [round(2 * length / voxel_mm) for length in image.shape]
    return resample_img(image, affine, shape, interpolation)


def run_ours(bids_dir, output_dir, subjects):
    """Return the CPU seconds of the whole command for each subject, and its peak memory."""
    shutil.rmtree(output_dir, ignore_errors=True)
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = sys.executable, "-m", "bids_wrapi", bids_dir, output_dir, "participant"
    options = "--morphometry", "momentum", "--nprocs", "1", "--participant-label", *subjects
    megabytes = measure_command(*command, *options).megabytes
    seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return seconds / len(subjects), megabytes


def run_peers(python, template_dir, scan, labels, output_dir):
    """Return the CPU seconds of each step. Finished runs are reused."""
    if not (output_dir / "seconds.json").exists():
        script = Path(__file__).with_name("registration_peers.py")
        command = [python, script, template_dir, scan, labels, output_dir]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return json.loads((output_dir / "seconds.json").read_text())


def compare_accuracy(subjects, label_paths, work_dir):
    dice = {"ours": [], "peers": []}
    warped = {"ours": [], "greedy": [], "SyN": []}
    for subject, labels_path in zip(subjects, label_paths, strict=True):
        labels = read_volume(labels_path)
        prefix = work_dir / "ours" / subject / "anat" / subject
        tissues = [read_volume(f"{prefix}_label-{n}_probseg.nii.gz") for n in ("GM", "WM", "CSF")]
        winners = np.argmax([*tissues, 1 - sum(tissues)], axis=0)
        dice["ours"].append(compute_tissue_dice(winners == 0, winners == 1, labels))
        classes = read_volume(work_dir / subject / "Atropos.nii.gz")
        dice["peers"].append(compute_tissue_dice(classes == 2, classes == 3, labels))
        transform = Path(f"{prefix}_from-T1w_to-{mni.SPACE_LABEL}_mode-image_xfm.h5")
        warped["ours"].append(warp_labels(labels_path, transform))
        for peer in ("greedy", "SyN"):
            warped[peer].append(read_volume(work_dir / subject / f"{peer}.nii.gz"))
    start_table("measure", "ours", "peers")
    ours, greedy, syn = map(compute_label_overlap, warped.values())
    print_row("label overlap", f"{ours:.3f}", f"greedy {greedy:.3f}, SyN {syn:.3f}")
    for index, name in enumerate(("GM", "WM")):
        ours, peers = (np.mean(values, axis=0)[index] for values in dice.values())
        print_row(f"{name} Dice", f"{ours:.3f}", f"N4 + Atropos {peers:.3f}")


def print_times(title, ours, peer_steps):
    seconds, megabytes = ours
    means = {name: np.mean([steps[name] for steps in peer_steps]) for name in peer_steps[0]}
    total = means["N4"] + means["Atropos"] + means["greedy"]
    steps = ", ".join(f"{name} {value:.1f}" for name, value in means.items())
    ours_text = f"{seconds:.1f} s, {megabytes:.0f} MB"
    print_row(title, ours_text, f"{total:.1f} s without SyN ({steps}); ratio {total / seconds:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("ixi_dir", "peer_python", "work_dir"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--n-subjects", type=int, default=8)
    arguments = parser.parse_args()
    ixi_dir, python, work_dir = arguments.ixi_dir, arguments.peer_python, arguments.work_dir
    scans = sorted(ixi_dir.glob("sub-*/anat/*_T1w.nii.gz"))[-arguments.n_subjects :]
    subjects = [scan.parents[1].name for scan in scans]
    labels = [next(ixi_dir.glob(f"derivatives/dlmuse/{s}/anat/*_dseg.nii.gz")) for s in subjects]

    write_peer_template(work_dir / "template", 2)
    peer_steps = [
        run_peers(python, work_dir / "template", *paths, work_dir / subject)
        for subject, *paths in zip(subjects, scans, labels, strict=True)
    ]
    single = run_ours(ixi_dir, work_dir / "ours", subjects[:1])
    ours = run_ours(ixi_dir, work_dir / "ours", subjects)
    compare_accuracy(subjects, labels, work_dir)
    print_times("CPU time of a 2 mm scan", ours, peer_steps)
    print_times("the same in a job of its own", single, peer_steps[:1])

    # A scan upsampled to 1 mm. The peers also register to a 2 mm template, as we do.
    fine_scan = work_dir / "1mm" / subjects[0] / "anat" / scans[0].name
    fine_scan.parent.mkdir(parents=True, exist_ok=True)
    nib.save(resample(nib.load(scans[0]), 1), fine_scan)
    nib.save(resample(nib.load(labels[0]), 1, "nearest"), work_dir / "labels.nii")
    paths = work_dir / "template", fine_scan, work_dir / "labels.nii", work_dir / "peers-1mm"
    ours = run_ours(work_dir / "1mm", work_dir / "ours-1mm", subjects[:1])
    print_times("a 1 mm scan in a job of its own", ours, [run_peers(python, *paths)])


if __name__ == "__main__":
    main()
