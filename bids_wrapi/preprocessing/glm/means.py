"""Each session's mean effect maps over its runs, which are written for use in other tools."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from bids_wrapi.io.atomic import write_json
from bids_wrapi.preprocessing.glm.outputs import RunOutputs, list_map_parts
from bids_wrapi.preprocessing.glm.run import PlannedRun, get_sidecar_path
from bids_wrapi.preprocessing.glm.series import get_map_extension, open_series
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.registry import open_map

_RUN_ENTITIES = re.compile(r"_(run|dir|acq)-[^_]+")


def write_mean_maps(runs: Iterable[PlannedRun]) -> None:
    """Write each map's unweighted mean over a session's runs, where every run has a value.

    Parameters
    ----------
    runs
        Fitted runs. A session is skipped if it has one run, or runs on different grids.
    """
    by_session = defaultdict(list)
    for run in runs:
        prefix = run.outputs.prefix
        by_session[prefix.with_name(_RUN_ENTITIES.sub("", prefix.name) + "Mean")].append(run)
    for prefix, members in by_session.items():
        first = members[0]
        spaces = [open_map(next(iter(run.map_paths.values())))[1]()[1] for run in members]
        if len(members) == 1 or not all(map(spaces[0].matches, spaces)):
            continue
        series = open_series(first.bold.path)
        names = {name for run in members for name in run.map_paths}
        paths = RunOutputs(prefix).get_map_paths(names, get_map_extension(first.bold.path))
        for name, path in paths.items():
            sources = [run.map_paths[name] for run in members if name in run.map_paths]
            maps = np.array(list(map(_read_flat_map, sources)))
            series.write_map(path, maps.mean(axis=0) * maps.all(axis=0))
            sidecar = {"Contrast": name, "Units": first.record.units}
            write_json(get_sidecar_path(path), sidecar | {"Sources": [p.name for p in sources]})


def _read_flat_map(path: Path) -> np.ndarray:
    """Return a map's values in the element order of `BoldSeries.write_map`."""
    images = [ImageFile.open(part).header for part in list_map_parts(path)]
    arrays = [image.agg_data() if path.suffix == ".gii" else image.dataobj for image in images]
    return np.concatenate([np.asarray(array, np.float32).ravel(order="F") for array in arrays])
