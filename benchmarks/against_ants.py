"""Morphometry against ANTs: agreement, time and memory at 1 mm. It needs `pip install antspyx`.

The template is registered to a warped, tilted and flipped copy of itself, since no second brain
is bundled with any of our dependencies.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ants
import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial.transform import Rotation

from bids_wrapi.derivatives.files import write_image
from bids_wrapi.spaces import deformation

SPACE = "MNI152NLin2009aSym"
KINDS = ("rigid", "warped", "modulated", "jacobian", "logjacobian", "momentum")


def register(directory: Path, start: Path) -> None:
    """Write a deformed template as a subject, and register it with ANTs."""
    images = {
        "T1w": datasets.load_mni152_template(1),
        "label-GM_probseg": datasets.load_mni152_gm_template(1),
        "label-WM_probseg": datasets.load_mni152_wm_template(1),
    }
    template, rng = images["T1w"], np.random.default_rng(0)
    nib.save(template, directory / "template.nii")
    tissues = nib.concat_images(list(images.values())[1:])
    nib.save(
        nib.Nifti1Image(tissues.get_fdata(dtype="f4"), template.affine), directory / "tissues.nii"
    )
    warp = gaussian_filter(rng.standard_normal((3, *template.shape), "f4"), 12, axes=(1, 2, 3))
    points = np.indices(template.shape, "f4") + 2.5 * warp / warp.std()
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = (
        1.06 * Rotation.from_rotvec([0.1, -0.05, 0.08]).as_matrix(),
        (6, -9, 4),
    )
    for name, image in images.items():
        values = map_coordinates(image.get_fdata(dtype="f4"), points, order=1)
        native = nib.Nifti1Image(values, pose @ template.affine).slicer[::-1]
        nib.save(native, f"{start}_{name}.nii.gz")
    result = ants.registration(
        ants.image_read(str(directory / "template.nii")),
        ants.image_read(f"{start}_T1w.nii.gz"),
        "SyN",
        reg_iterations=(20, 0, 0),
        aff_iterations=(200, 100, 0, 0),
        write_composite_transform=True,
        outprefix=str(directory / "ants"),
    )
    Path(result["fwdtransforms"]).rename(f"{start}_from-T1w_to-{SPACE}_mode-image_xfm.h5")


def main(directory: Path) -> None:
    """Run the comparison, and print its results."""
    start = directory / "bids/sub-01/anat/sub-01"
    composite = Path(f"{start}_from-T1w_to-{SPACE}_mode-image_xfm.h5")
    start.parent.mkdir(parents=True, exist_ok=True)
    if not composite.exists():  # apart, or its memory would count as the command's
        with ProcessPoolExecutor(1) as pool:
            pool.submit(register, directory, start).result()

    clock = time.perf_counter()
    command = [
        sys.executable,
        "-m",
        "bids_wrapi",
        directory / "bids",
        directory / "out",
        "participant",
    ]
    shutil.rmtree(directory / "out", ignore_errors=True)
    child = subprocess.Popen(
        [*command, "--morphometry", *KINDS, "--template", directory / "tissues.nii"]
    )
    peak = os.wait4(child.pid, 0)[2].ru_maxrss / 1e6
    print(f"All kinds: {time.perf_counter() - clock:.1f} s, {peak:.2f} GB")

    fixed, gray = (
        ants.image_read(str(p))
        for p in (directory / "template.nii", f"{start}_label-GM_probseg.nii.gz")
    )
    warped = ants.apply_transforms(fixed, gray, [str(composite)]).numpy()
    grid_file = str(directory / "template.nii")

    def compose_transforms():
        """With the affine part, which ANTs' Jacobian cannot take from a composite."""
        return ants.apply_transforms(
            fixed, gray, [str(composite)], compose=str(directory / "whole")
        )

    def run_ants(source, name):
        image = ants.create_jacobian_determinant_image(ants.image_read(grid_file), source)
        ants.image_write(image, str(directory / name))
        return image.numpy()

    def run_ours(source, save, name):
        points, grid = deformation.read_deformation(source, None)
        save(directory / name, grid.to_image(deformation.compute_jacobian(points, grid)))

    # Each side's own kind of field, uncompressed and in single precision.
    field = nib.load(compose_transforms())
    field.set_data_dtype("f4")
    nib.save(field, directory / "field.nii")
    points, grid = deformation.read_deformation(composite, None)
    nib.save(grid.to_image(points.T), directory / "y_field.nii")
    for title, *sides in (
        (
            "from the .h5 to .nii.gz",
            lambda: run_ours(composite, write_image, "ours.nii.gz"),
            lambda: run_ants(compose_transforms(), "ants.nii.gz"),
        ),
        (
            "from an uncompressed field to .nii",
            lambda: run_ours(
                directory / "y_field.nii", lambda p, image: nib.save(image, p), "ours.nii"
            ),
            lambda: run_ants(str(directory / "field.nii"), "ants.nii"),
        ),
    ):
        seconds = [min(timeit.repeat(side, number=1, repeat=2)) for side in sides]
        print(f"Jacobian, {title}: ours {seconds[0]:.2f} s, ANTs {seconds[1]:.2f} s")
    jacobian = run_ants(str(directory / "field.nii"), "ants.nii")

    brain = fixed.numpy() > 0
    for kind, expected in (("warped", warped), ("jacobian", jacobian)):
        (path,) = directory.glob(f"out/sub-01/anat/*_desc-{kind}_*.nii.gz")
        actual, expected = nib.load(path).get_fdata()[brain], expected[brain]
        r, difference = np.corrcoef(actual, expected)[0, 1], np.abs(actual - expected).max()
        print(f"{kind}: r = {r:.6f}, largest difference {difference:.2g}, sd {expected.std():.2g}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="For the images; the registration is kept.")
    main(parser.parse_args().directory)
