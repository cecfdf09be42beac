"""A flat map as a file in the format of its inputs."""

from pathlib import Path
from typing import Any

from bids_wrapi.array_types import Bools, Floats
from bids_wrapi.derivatives.files import write_cells, write_image
from bids_wrapi.io.atomic import write_json
from bids_wrapi.spaces.space import MapWriters, Space


def write_map(stem: Path, space: Space, flat: Floats, present: Bools, **metadata: Any) -> None:
    """Write a flat map in the file format of `space`, and `metadata` as its JSON sidecar.

    Parameters
    ----------
    stem
        The path without an extension.
    flat, present : shape (space.size,)
        The values, and the elements that a CIFTI file includes.
    """
    space.write_map(stem, flat, present, MapWriters(write_image, write_cells))
    if not space.can_smooth:
        metadata.pop("SmoothingFWHM", None)
    write_json(Path(f"{stem}.json"), metadata)
