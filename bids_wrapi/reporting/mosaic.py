"""Images of brain slices, drawn with Pillow: matplotlib is too slow to run for every scan."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.spaces.interpolation import apply_affine, interpolate_trilinear
from bids_wrapi.spaces.volume import VolumeSpace

# Each slice's axis and position in mm, and the extent that is drawn along x, y and z.
SLICES = ((0, -8), (1, -18), (2, -28), (2, 8), (2, 32))
EXTENTS_MM = ((-88, 88), (-120, 88), (-80, 96))
PIXEL_MM = 1
LABEL_HEIGHT = 20


def sample_slices(values: Floats, grid: VolumeSpace, affine: Floats | None = None) -> Floats:
    """Interpolate a volume on `SLICES`, side by side, with the subject's left on the left.

    Parameters
    ----------
    values : shape (grid.size,)
    affine : shape (4, 4)
        From MNI mm to the mm of `grid`; by default the identity.

    Returns
    -------
    strip : shape (height, width)
    """
    height = max(high - low for low, high in EXTENTS_MM) // PIXEL_MM
    panels = []
    for axis, position in SLICES:
        rightward, upward = (other for other in range(3) if other != axis)
        columns = np.arange(*EXTENTS_MM[rightward], PIXEL_MM)
        rows = np.mean(EXTENTS_MM[upward]) + PIXEL_MM * (height / 2 - np.arange(height))
        points = np.full((height, len(columns), 3), position, np.float32)
        points[..., rightward] = columns
        points[..., upward] = rows[:, None]
        moved = apply_affine(points.reshape(-1, 3), np.eye(4) if affine is None else affine)
        panels.append(interpolate_trilinear(values, grid, moved).reshape(height, -1))
    return np.hstack(panels)


def draw_outlines(strip: Floats, regions: Sequence[tuple[np.ndarray, str]] = ()) -> Floats:
    """Convert a strip with values from 0 to 1 to RGB, and outline regions on it.

    Parameters
    ----------
    regions
        Pairs of a Boolean array with the strip's shape, and a color such as `#d55e00`.

    Returns
    -------
    image : shape (height, width, 3)
    """
    from scipy.ndimage import binary_erosion

    image = np.repeat(strip.clip(0, 1)[..., None], 3, axis=2)
    for is_inside, color in regions:
        rgb = np.frombuffer(bytes.fromhex(color[1:]), np.uint8) / 255
        image[is_inside & ~binary_erosion(is_inside)] = rgb
    return image


def encode_mosaic(rows: Mapping[str, Floats], file_format: str = "png") -> bytes:
    """Stack images under their titles, and return the file's content.

    Parameters
    ----------
    rows
        By title, the results of `draw_outlines`.
    file_format
        `png` or `jpeg`.
    """
    from PIL import Image, ImageDraw, ImageFont

    height, width, _ = next(iter(rows.values())).shape
    mosaic = Image.new("RGB", (width, len(rows) * (height + LABEL_HEIGHT)))
    drawing = ImageDraw.Draw(mosaic)
    font = ImageFont.load_default(14)
    for index, (title, image) in enumerate(rows.items()):
        top = index * (height + LABEL_HEIGHT)
        mosaic.paste(
            Image.fromarray(np.rint(255 * image).astype(np.uint8)), (0, top + LABEL_HEIGHT)
        )
        drawing.text((4, top + 3), title, "white", font)
    content = io.BytesIO()
    mosaic.save(content, file_format, compress_level=3, quality=85)
    return content.getvalue()
