"""One score for each of very many models that share their targets, as in a searchlight.

`metrics` sorts every fit's outputs. Here the targets are indexed once, and a model's fits are the
last axis, over which the comparisons are vectorized.
"""

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.runtime.jit import compile_with_numba

# The outputs of this many targets are compared at a time, so that they stay in cache.
TILE_WIDTH = 128


class AucScorer:
    """The AUC over pairs of samples from one site, averaged over the one-vs-rest outputs.

    Parameters
    ----------
    labels : shape (n_fits, n_outputs, n_samples)
        +1 or -1.
    sites : shape (n_samples,)
    """

    name = "auc"
    chance = 0.5

    def __init__(self, labels: Floats, sites: Ints) -> None:
        is_positive = labels.reshape(-1, len(sites)).T > 0
        self._indices = []
        n_pairs: Floats = np.zeros(is_positive.shape[1])
        for in_site in np.unique(sites)[:, None, None] == sites[:, None]:
            masks = in_site & is_positive, in_site & ~is_positive
            self._indices.append([_list_rows(mask) for mask in masks])
            n_pairs += masks[0].sum(axis=0) * masks[1].sum(axis=0)
        n_pairs = n_pairs.reshape(labels.shape[:2])
        n_defined = np.count_nonzero(n_pairs, axis=1, keepdims=True)
        self._weights = 1 / np.where(n_pairs > 0, 2 * n_pairs * n_defined, np.inf)

    def score(self, outputs: Floats) -> Floats:
        """Score outputs (n_models, n_samples, n_fits * n_outputs); returns (n_models, n_fits)."""
        margins = np.zeros((len(outputs), outputs.shape[2]))
        for positives, negatives in self._indices:
            _add_pair_margins(outputs, positives, negatives, margins)
        weighted = margins.reshape(-1, *self._weights.shape) * self._weights
        return self.chance + weighted.sum(axis=2)


class CorrelationScorer:
    """Pearson's correlation of outputs and targets, both centered within sites.

    Parameters
    ----------
    targets : shape (n_samples, n_fits)
    sites : shape (n_samples,)
    """

    name = "r"
    chance = 0.0

    def __init__(self, targets: Floats, sites: Ints) -> None:
        membership = np.unique(sites)[:, None] == sites
        self._basis = (membership / np.sqrt(membership.sum(axis=1, keepdims=True))).astype("f4")
        centered = self._center(targets)
        norms = np.linalg.norm(centered, axis=0)
        self._targets = (centered / np.where(norms > 0, norms, np.inf)).astype(np.float32)

    def score(self, outputs: Floats) -> Floats:
        """Score outputs (n_models, n_samples, n_fits); constant ones get 0. (n_models, n_fits)."""
        centered = self._center(outputs)
        norms = np.sqrt(np.einsum("ijk,ijk->ik", centered, centered))
        return np.einsum("ijk,jk->ik", centered, self._targets) / np.where(norms > 0, norms, np.inf)

    def _center(self, values: Floats) -> Floats:
        return values - self._basis.T @ (self._basis @ values)


def _list_rows(mask: np.ndarray) -> Ints:
    """Return the rows where each column of `mask` is True, (max_count, n_columns), padded by -1."""
    order = np.argsort(~mask, axis=0, kind="stable")[: mask.sum(axis=0).max()]
    rows = np.where(np.take_along_axis(mask, order, axis=0), order, -1)
    return np.ascontiguousarray(rows, np.int32)


@compile_with_numba
def _add_pair_margins(outputs: Floats, positives: Ints, negatives: Ints, margins: Floats) -> None:
    """Add the number of concordant minus discordant pairs to `margins`, (n_models, n_targets)."""
    n_models, _, n_targets = outputs.shape
    positive_outputs = np.zeros((len(positives), TILE_WIDTH), np.float32)
    negative_outputs = np.zeros((len(negatives), TILE_WIDTH), np.float32)
    counts = np.zeros(TILE_WIDTH, np.int32)
    for model in range(n_models):
        for start in range(0, n_targets, TILE_WIDTH):
            width = min(TILE_WIDTH, n_targets - start)
            _gather_tile(outputs[model], positives, start, width, positive_outputs)
            _gather_tile(outputs[model], negatives, start, width, negative_outputs)
            # A multiple of the vector length avoids a scalar remainder loop.
            padded_width = min(TILE_WIDTH, (width + 31) // 32 * 32)
            for i in range(len(positives)):
                counts[:] = 0
                for j in range(len(negatives)):
                    for k in range(padded_width):
                        a = positive_outputs[i, k]
                        b = negative_outputs[j, k]
                        counts[k] += np.int32(a > b) - np.int32(a < b)
                for k in range(width):
                    margins[model, start + k] += counts[k]


@compile_with_numba
def _gather_tile(outputs: Floats, rows: Ints, start: int, width: int, tile: Floats) -> None:
    """Copy the outputs at `rows` to `tile`. Padding becomes NaN, for which comparisons fail."""
    for i in range(len(rows)):
        for k in range(width):
            row = rows[i, start + k]
            tile[i, k] = outputs[row, start + k] if row >= 0 else np.nan
