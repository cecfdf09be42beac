"""Selection of the `Space` subclass for a file or for a stored record."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bids_wrapi.array_types import Floats
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.named import ConnectomeSpace, TableSpace, is_connectome
from bids_wrapi.spaces.space import Space
from bids_wrapi.spaces.surface import SurfaceSpace, is_surface
from bids_wrapi.spaces.volume import VolumeSpace

MapReader = Callable[[], tuple[Floats, Space]]


def open_map(path: Path, max_components: int = 1) -> tuple[str, MapReader]:
    """Open a map file without decoding it, so that a cached map need not be read.

    Returns
    -------
    checksum
        SHA-256 of the file and its companion files.
    read
        Returns the values, shape (n_components, space.size), and their space.
    """
    space_class: type[Space] = VolumeSpace
    if is_surface(path):
        space_class = SurfaceSpace
    elif is_connectome(path):
        space_class = ConnectomeSpace
    file = ImageFile.open(path)
    checksum = space_class.compute_checksum(file, max_components)
    return checksum, partial(space_class.read_map, file, max_components)


def from_record(record: dict[str, Any]) -> Space:
    """Return the space of a stored record, whose keys determine the subclass.

    Parameters
    ----------
    record
        The result of `Space.to_record`, as a cache sidecar or a saved model stores it.
    """
    if "meshes" in record:
        volume = record["volume"] and VolumeSpace.from_record(record["volume"])
        return SurfaceSpace(record["is_cifti"], record["meshes"], record["voxels"], volume)
    if "shape" in record:
        return VolumeSpace.from_record(record)
    if "nodes" in record:
        return ConnectomeSpace(tuple(record["nodes"]))
    return TableSpace(tuple(record["columns"]))
