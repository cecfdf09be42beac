"""The quality figures of one scan."""

import numpy as np
from nibabel.affines import from_matvec

from bids_wrapi.array_types import Floats
from bids_wrapi.preprocessing.registration import mni
from bids_wrapi.preprocessing.segmentation.segment import Segmentation
from bids_wrapi.reporting.figures import SERIES
from bids_wrapi.reporting.mosaic import draw_outlines, encode_mosaic, sample_slices
from bids_wrapi.spaces.volume import VolumeSpace

# The brightness with which gray and white matter are drawn.
TISSUE_BRIGHTNESS = np.array([0.55, 1], np.float32)
_AMBER, _SKY_BLUE = SERIES[4:6]


def draw_rejected_scan(values: Floats, grid: VolumeSpace) -> bytes:
    """Return a PNG of slices around the center of the field of view.

    Parameters
    ----------
    values : shape (grid.size,)
    """
    center = grid.compute_positions(np.array([0, grid.size - 1])).mean(axis=0)
    strip = sample_slices(values, grid, from_matvec(np.eye(3), center - [0, -16, 8]))
    scaled = strip / np.maximum(np.percentile(strip, 99), 1e-30)
    return encode_mosaic({"Rejected scan, as its header orients it": draw_outlines(scaled)})


def draw_segmentation(segmentation: Segmentation, grid: VolumeSpace) -> bytes:
    """Return a PNG of the corrected scan with its tissues' outlines, and of the tissues.

    Parameters
    ----------
    grid
        The grid of the segmentation's arrays.
    """
    scan = sample_slices(segmentation.corrected, grid, segmentation.affine) / 1.25
    gray, white, csf = (
        sample_slices(tissue, grid, segmentation.affine) / 255 for tissue in segmentation.tissues
    )
    outlines = [(gray + white > 0.5, _AMBER), (white > 0.5, _SKY_BLUE)]
    tissues = TISSUE_BRIGHTNESS[0] * gray + white + 0.2 * csf
    rows = {
        "Bias-corrected scan, with the left on the left": draw_outlines(scan),
        "Brain (amber) and white matter (blue)": draw_outlines(scan, outlines),
        "CSF, grey matter and white matter": draw_outlines(tissues),
    }
    return encode_mosaic(rows)


def draw_registration(
    aligned: Floats, warped: Floats, rebuilt: Floats, template: Floats, grid: VolumeSpace
) -> bytes:
    """Return a PNG of a subject before and after warping, and of their shape from momentum.

    Parameters
    ----------
    aligned, warped, rebuilt, template : shape (2, grid.size)
        Gray and white matter: the subject's after the affine and after the deformation, the
        template's after the deformation that the momentum generates, and the template's own.
    """

    def draw_tissues(tissues: Floats, outlined: Floats) -> Floats:
        brain = sample_template_slices(outlined.sum(axis=0), grid) > 0.5
        strip = sample_template_slices(TISSUE_BRIGHTNESS @ tissues, grid)
        return draw_outlines(strip, [(brain, _AMBER)])

    rows = {
        "Affinely aligned, with the template's outline": draw_tissues(aligned, template),
        "Warped, with the template's outline": draw_tissues(warped, template),
        "The template shot by the scalar momentum, with the subject's outline": draw_tissues(
            rebuilt, aligned
        ),
    }
    return encode_mosaic(rows)


def sample_template_slices(values: Floats, grid: VolumeSpace) -> Floats:
    """Return `sample_slices` of a volume on a template's grid, a translation of the MNI grid.

    Parameters
    ----------
    values : shape (grid.size,)
    """
    return sample_slices(values, grid, grid.affine @ np.linalg.inv(mni.GRID.affine))
