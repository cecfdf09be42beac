"""Region rankings of any map, and their distance (Schrouff et al. 2013)."""

import tempfile
from pathlib import Path

import pandas as pd

from bids_wrapi.analyses.consortium.maps import MapOptions, compare_maps
from bids_wrapi.api.images import Image, ensure_image_file
from bids_wrapi.config.values import BUNDLED_ATLASES
from bids_wrapi.errors import UsageError
from bids_wrapi.spaces.names import OTHERS
from bids_wrapi.stats import rankings
from bids_wrapi.workflows.participant import log_warnings


def rank_map(
    image: Image, atlas: Image = "aal", *, mask: Image | None = None, above: float | None = None
) -> pd.DataFrame:
    """Return a table of a volume's atlas regions, scored by their mean absolute value.

    The scores and ranks are those of `bids_wrapi-compare`.

    Parameters
    ----------
    image
        A 3D map, as a path or a nibabel image.
    atlas
        "aal", "brodmann" or a label image.
    mask
        The voxels to use. By default, those in which the map has a value.
    above
        For a map of scores, the chance level. Only the excess over it is counted.

    Returns
    -------
    regions
        One row per region, with its `name` and its normalized weight `nw`.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        is_bundled = isinstance(atlas, str) and atlas.lower() in BUNDLED_ATLASES
        atlas_source = str(atlas).lower() if is_bundled else ensure_image_file(atlas, directory)
        mask_path = None if mask is None else ensure_image_file(mask, directory)
        options = MapOptions((atlas_source,), (), mask_path, above)
        ranked = compare_maps([("map", ensure_image_file(image, directory))], options)
    log_warnings(ranked.notes)
    return ranked.maps[0].regions.dropna(axis=1, how="all")


def ranking_distance(a: pd.DataFrame, b: pd.DataFrame, by: str = "nw") -> float:
    """Compute the fraction of region pairs that two tables order oppositely.

    Parameters
    ----------
    a, b
        Regions tables. Rows are matched by `name`, and `others` is excluded.
    by
        The column to rank by.

    Returns
    -------
    distance
        0 for the same order, and 1 for its reverse.
    """
    for table in (a, b):
        if not {"name", by} <= set(table) or table["name"].duplicated().any():
            raise UsageError(f"A ranking needs the columns name and {by}, and one row per region.")
    merged = a[["name", by]].merge(b[["name", by]], on="name").dropna()
    merged = merged[merged["name"] != OTHERS]
    if len(merged) < 2:
        raise UsageError("The rankings share fewer than two regions.\nUse one atlas for both.")
    scores_a, scores_b = merged.iloc[:, 1:].to_numpy(float).T
    return float(rankings.compute_ranking_distance(scores_a[None], scores_b[None])[0])
