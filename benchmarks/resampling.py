"""How much a saved model's outputs change when its new maps come from another voxel grid.

    BIDS_WRAPI_DATA=DIR python -m benchmarks.resampling

Images with 2 mm voxels are sampled on another grid by cubic splines, as a pipeline with another
voxel size would, and then go through the product's interpolation and smoothing. A ridge regression
is trained on the original images of one half of the subjects, and predicts others.
"""

import os
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn import datasets
from scipy import ndimage

from bids_wrapi.analyses.applying.resampling import (
    MAX_PROBE_COUNT,
    MAX_RELATIVE_CHANGE,
    compute_round_trip_error,
)
from bids_wrapi.spaces.volume import VolumeSpace

SHAPE = (56, 64, 20)
MODEL_GRID = VolumeSpace(SHAPE, np.diag([2.0, 2, 2, 1]))
VOXEL_SIZES = (1.0, 1.5, 2.0, 3.0)
FWHMS = (0, 4, 8, 12)


def crop_center(values):
    """Return the box of `SHAPE` around the image's center of mass."""
    center = np.rint(ndimage.center_of_mass(values != 0)).astype(int)
    starts = np.clip(center - np.array(SHAPE) // 2, 0, np.subtract(values.shape, SHAPE))
    return values[tuple(map(slice, starts, starts + SHAPE))]


def load_studies(root):
    """Yield the name, images, targets and subject indices of each study."""
    paths = sorted(root.glob("pain/sub-*/func/*.nii.gz"))
    images = [np.nan_to_num(nib.load(path).get_fdata()) for path in paths]
    box = tuple(
        slice((n - m) // 2, (n - m) // 2 + m) for n, m in zip(images[0].shape, SHAPE, strict=True)
    )
    is_heat = np.array(["heat" in path.name for path in paths], float)
    yield "pain contrasts", [image[box] for image in images], is_heat, np.arange(len(paths)) // 2
    table = pd.read_csv(root / "ixi/participants.tsv", sep="\t")
    paths = [next(root.glob(f"ixi/{name}/anat/*.nii.gz")) for name in table["participant_id"]]
    images = [crop_center(nib.as_closest_canonical(nib.load(path)).get_fdata()) for path in paths]
    yield "IXI T1w", [i / i.mean() for i in images], table["age"].to_numpy(), np.arange(len(paths))
    # The hard case: tissue maps that nothing has smoothed, whose noise spans about two voxels.
    rng = np.random.default_rng(0)
    gray = crop_center(datasets.load_mni152_gm_template(2).get_fdata())
    noise = ndimage.gaussian_filter(rng.normal(size=(120, *SHAPE)), 0.85, axes=(1, 2, 3))
    ages = rng.normal(size=120)
    loss = 0.01 * ages[:, None, None, None] * (np.indices(SHAPE)[0] < 14)
    yield (
        "simulated gray matter",
        gray * (1 + 0.08 * noise / noise.std() - loss),
        ages,
        np.arange(120),
    )


def make_source_grid(voxel_size):
    """Return a grid of `voxel_size` mm that is shifted against the model's."""
    affine = np.diag([voxel_size] * 3 + [1.0])
    affine[:3, 3] = -0.7
    return VolumeSpace(tuple(int(2 * length / voxel_size) + 2 for length in SHAPE), affine)


def resample_through_grid(image, source):
    """Sample an image on `source`; return it on the model's grid, and its round-trip error."""
    to_image = np.linalg.inv(MODEL_GRID.affine) @ source.affine
    values = ndimage.affine_transform(image, to_image, output_shape=source.shape, mode="nearest")
    aligned = MODEL_GRID.align_map(values.ravel("F")[None], source, False)
    is_covered = np.ones(MODEL_GRID.size, bool)
    return aligned[0], compute_round_trip_error(aligned, is_covered, MODEL_GRID, source, False)[0]


def main():
    """Print the outputs' true change and the product's estimate, in SDs at one target value."""
    rows = {}
    for name, images, target, subjects in load_studies(Path(os.environ["BIDS_WRAPI_DATA"])):
        is_new = subjects % 2 == 1
        probes = np.flatnonzero(is_new)[:MAX_PROBE_COUNT]
        original = np.array([image.ravel("F") for image in images], np.float32)
        resampled = {
            size: np.array(
                [resample_through_grid(images[i], make_source_grid(size)) for i in probes]
            )
            for size in VOXEL_SIZES
        }
        for fwhm in FWHMS:
            maps = MODEL_GRID.smooth_map(original, fwhm).astype(float)
            centered = maps[~is_new] - maps[~is_new].mean(axis=0)
            kernel = centered @ centered.T
            kernel += 0.1 * kernel.diagonal().mean() * np.eye(len(kernel))
            weights = np.linalg.solve(kernel, target[~is_new] - target[~is_new].mean()) @ centered
            outputs = maps @ weights
            line = np.polyfit(target[is_new], outputs[is_new], 1)
            output_sd = (outputs - np.polyval(line, target))[is_new].std()
            for size, values in resampled.items():
                changes = MODEL_GRID.smooth_map(values, fwhm) @ weights
                changes[:, 0] -= outputs[probes]
                true, estimate = np.sqrt(np.mean(changes**2, axis=0)) / output_sd
                is_coarser = size > MODEL_GRID.voxel_sizes.max()
                verdict = "refused" if is_coarser or estimate > MAX_RELATIVE_CHANGE else "accepted"
                cell = f"{true:.2f} ({estimate:.2f}, {verdict})"
                rows.setdefault((name, f"{size:g} mm"), {})[f"FWHM {fwhm}"] = cell
    print(pd.DataFrame(rows).T.to_string())


if __name__ == "__main__":
    main()
