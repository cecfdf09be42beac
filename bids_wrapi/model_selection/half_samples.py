"""Half samples, whose estimates vary about as much as those of new studies would.

The bootstrap is unsuitable: its duplicate samples drive an evidence-tuned noise variance to zero.
"""

import numpy as np

from bids_wrapi.array_types import Ints
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import draw_even_splits


def draw_half_samples(design: Design, n_half_samples: int, rng: np.random.Generator) -> list[Ints]:
    """Draw random halves of the groups without replacement, stratified by site and class.

    Parameters
    ----------
    n_half_samples
        The first half samples from `rng` are the same for any count.

    Returns
    -------
    list of arrays
        The sample indices of `n_half_samples` half samples. Entries 2k and 2k + 1 are complements.
    """
    return draw_even_splits(design, design.sites, (n_half_samples + 1) // 2, rng)[:n_half_samples]
