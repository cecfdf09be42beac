"""Interpolation of new maps to a saved model's voxel grid, where that hardly changes its outputs.

Interpolation blurs a map. That is harmless for a smooth contrast map, but in a tissue map it blurs
the anatomy that all subjects share, which can shift every output by several standard deviations.
The effect is therefore measured for the model and the maps at hand.
"""

from dataclasses import replace
from itertools import chain

import numpy as np

from bids_wrapi.array_types import Bools, Floats
from bids_wrapi.derivatives.saved import SavedModel
from bids_wrapi.errors import DataError
from bids_wrapi.features.common_grid import Rows
from bids_wrapi.features.messages import format_subjects
from bids_wrapi.features.prepared import PreparedMap
from bids_wrapi.spaces.space import Space
from bids_wrapi.spaces.volume import VolumeSpace

# The limit on a round trip's change of the outputs, in SDs of the outputs at one target value.
MAX_RELATIVE_CHANGE = 0.2
MAX_PROBE_COUNT = 10


def resample_to_model_grid(
    name: str, rows: Rows, saved: SavedModel, fwhm: float
) -> tuple[Rows, list[str]]:
    """Assign the model's grid to the volumes on a finer or shifted one, if that is harmless.

    Raises DataError if it is not. Other maps are unchanged, as all are if the model does not store
    its outputs' SD.

    Parameters
    ----------
    name, fwhm
        The feature's name, and its smoothing in mm.
    rows
        The maps of each sample.

    Returns
    -------
    rows
    notes
        On the resampled maps.
    """
    grid = saved.masks[name].space
    output_sd = saved.uncertainty.output_sd if saved.uncertainty else None
    if not output_sd:
        return rows, []
    rows = [
        [replace(item, space=grid) if _is_eligible(item.space, grid) else item for item in row]
        for row in rows
    ]
    by_grid: dict[str, list[PreparedMap]] = {}
    for prepared in chain(*rows):
        if prepared.regridding == "resampled":
            by_grid.setdefault(str(prepared.source_space), []).append(prepared)
    notes = []
    for source, maps in by_grid.items():
        changes = [_measure_change(item, saved, name, fwhm) for item in maps[:MAX_PROBE_COUNT]]
        relative_change = np.sqrt(np.mean(np.square(changes))) / output_sd
        if relative_change > MAX_RELATIVE_CHANGE:
            raise DataError(
                f"{len(maps)} of the maps of {name} are not on the saved model's voxel grid, and "
                f"resampling would change its outputs by about {relative_change:.2g} standard "
                f"deviations; the limit is {MAX_RELATIVE_CHANGE:g}.\n"
                f"  found:    {source} ({maps[0].source})\n  expected: {grid}\n"
                "Compute the maps on the model's grid, or fit the model with more --smoothing."
            )
        notes.append(
            f"Maps of {name} were resampled from {source} to the model's grid, which changes its "
            f"outputs by about {relative_change:.1g} standard deviations: {format_subjects(maps)}."
        )
    return rows, notes


def compute_round_trip_error(
    values: Floats, is_covered: Bools, grid: Space, source: Space, is_binary: bool
) -> Floats:
    """Compute the change in a map that is interpolated to `source` and back to `grid`.

    Parameters
    ----------
    values : shape (n_components, grid.size)
    is_covered : shape (grid.size,)
        Where the map has a value.

    Returns
    -------
    error : shape (n_components, grid.size)
        0 where the interpolation involves a voxel without a value.
    """
    returned, is_returned = (
        grid.align_map(source.align_map(array, grid, is_binary), source, is_binary)
        for array in (values, is_covered[None])
    )
    return (returned - values) * is_returned


def _is_eligible(space: Space, grid: Space) -> bool:
    """Return whether `space` is a voxel grid that is parallel to `grid`, and no coarser.

    A coarser grid has already lost detail, which no round trip can measure.
    """
    if not (isinstance(space, VolumeSpace) and isinstance(grid, VolumeSpace)):
        return False
    steps = np.linalg.solve(grid.affine[:3, :3], space.affine[:3, :3])
    return grid.is_parallel(space) and bool(np.abs(steps).max() <= 1.001)


def _measure_change(prepared: PreparedMap, saved: SavedModel, name: str, fwhm: float) -> Floats:
    """Return the change in the model's outputs, (n_outputs,), from a round trip of one map."""
    mask = saved.masks[name]
    feature = saved.predictor.features[name]
    finite, covered = prepared.load_coverage()
    error = compute_round_trip_error(
        prepared.load_values(),
        covered if mask.zero_is_gap else finite,
        mask.space,
        prepared.source_space,
        prepared.is_binary,
    )
    columns = mask.to_columns(mask.space.smooth_map(error * mask.coverage, fwhm))
    return feature.to_data_units(feature.weights) @ columns
