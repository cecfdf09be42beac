"""Mixed-site splits (Schrouff et al. 2013): two sets that both take half of two subgroups."""

import numpy as np

from bids_wrapi.array_types import Ints
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import draw_even_splits


def draw_mixed_site_splits(
    design: Design, rows_a: Ints, rows_b: Ints, n_splits: int, rng: np.random.Generator
) -> list[Ints]:
    """Split the union of two subgroups into random halves, stratified by subgroup and class.

    A group (subject or family) stays together, unless it is in both subgroups: then its samples of
    one subgroup go to either side, so that the sides share subjects as the subgroups do.

    Parameters
    ----------
    rows_a, rows_b : shape (n_samples_a,) and (n_samples_b,)
        The subgroups' sample indices in `design`.

    Returns
    -------
    list of arrays
        Sample indices. Entries 2k and 2k + 1 are the two sides of split k, for k < `n_splits`.
    """
    rows = np.concatenate([rows_a, rows_b])
    subgroups = np.repeat([0, 1], [len(rows_a), len(rows_b)])
    sides = draw_even_splits(design.take(rows), subgroups, n_splits, rng, swapped=subgroups)
    return [rows[side] for side in sides]
