"""Write the bundled 2 mm template from nilearn's 1 mm ICBM152 images."""

import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy.ndimage import binary_fill_holes, convolve1d

from bids_wrapi.preprocessing.registration.mni import GRID, TEMPLATE_PATH
from bids_wrapi.spaces.volume import VolumeSpace


def downsample(volume: np.ndarray, source: VolumeSpace) -> np.ndarray:
    """Average over 2 mm voxels that are centered on every second 1 mm voxel."""
    for axis in range(3):
        volume = convolve1d(volume.astype(float), [0.25, 0.5, 0.25], axis)
    return GRID.resample_nearest(volume.ravel(order="F"), source)


def main() -> None:
    t1w = datasets.load_mni152_template(resolution=1)
    gray = datasets.load_mni152_gm_template(resolution=1)
    white = datasets.load_mni152_wm_template(resolution=1)
    source = VolumeSpace(t1w.shape, t1w.affine)
    volumes = [image.get_fdata() for image in (t1w, gray, white)]
    volumes.append(binary_fill_holes(volumes[0] > 0))
    values = np.array([downsample(volume, source) for volume in volumes])
    image = GRID.to_image(np.rint(255 * values).astype(np.uint8))
    image.header.set_slope_inter(1 / 255, 0)
    nib.save(image, TEMPLATE_PATH)


if __name__ == "__main__":
    main()
