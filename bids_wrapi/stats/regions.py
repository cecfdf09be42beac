"""Regional averages of maps, and their z-scores.

`nw` is the normalized weight NW of Schrouff et al. (2013), eq. 1: a region's mean absolute weight.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from bids_wrapi.array_types import Floats, Ints

# The floor on NW, as a fraction of its map's mean, which keeps the logarithm finite.
MIN_RELATIVE_WEIGHT = 1e-6


class Parcellation:
    """The assignment of a feature's columns to the regions of several atlases.

    Parameters
    ----------
    labels : for every atlas, shape (n_columns,) or (n_columns, 2)
        Region indices from 0. An edge has two, and counts twice in a region with both its nodes.
    n_regions
        For every atlas, including the last region, `others`, which has the unlabeled columns.
    n_components
        The number of consecutive columns that form one element.

    Attributes
    ----------
    regions : shape (n_columns, n_memberships)
        Region indices, numbered consecutively through all atlases.
    counts : shape (n_all_regions,)
        The number of memberships of every region.
    """

    def __init__(
        self, labels: Sequence[Ints], n_regions: Sequence[int], n_components: int = 1
    ) -> None:
        self.n_components = n_components
        self._offsets = np.cumsum([0, *n_regions])
        self.regions = np.column_stack(list(map(np.add, labels, self._offsets)))
        self.counts = np.bincount(self.regions.ravel(), minlength=self._offsets[-1])

    @property
    def n_features(self) -> list[Ints]:
        """For every atlas, the number of distinct elements in its regions, shape (n_regions,)."""
        ordered = np.sort(self.regions, axis=1)
        distinct = ordered[np.diff(ordered, prepend=-1) > 0]
        column_counts = np.bincount(distinct, minlength=len(self.counts))
        return self.split_by_atlas(column_counts // self.n_components)

    def index_regions(self, columns: Ints) -> tuple[Ints, Ints]:
        """Return the sorted regions that contain `columns`, and each membership's index in them."""
        return np.unique(self.regions[columns], return_inverse=True)

    def compute_norms(self, values: Floats) -> Floats:
        """Compute every element's L2 norm over outputs and components.

        Parameters
        ----------
        values : shape (n_outputs, n_columns, ...)
            May be overwritten.

        Returns
        -------
        norms : shape (n_columns, ...)
            An element's norm is repeated in all its columns.
        """
        if len(values) == self.n_components == 1:
            return np.abs(values[0], out=values[0])
        squares = np.square(values).reshape(len(values), -1, self.n_components, *values.shape[2:])
        return np.sqrt(squares.sum(axis=(0, 2))).repeat(self.n_components, axis=0)

    def average_map(self, values: Floats) -> list[Floats]:
        """Average a map, shape (n_columns,), by region: one array (n_regions,) per atlas."""
        repeated = values.repeat(self.regions.shape[1])
        sums = np.bincount(self.regions.ravel(), repeated, len(self.counts))
        return self.compute_means(sums.astype(float))

    def compute_means(self, sums: Floats) -> list[Floats]:
        """Divide regional sums by the regions' sizes, and split the means by atlas.

        Parameters
        ----------
        sums : shape (n_all_regions, n_fits)

        Returns
        -------
        means : for every atlas, shape (n_fits, n_regions)
            NaN for a region without columns.
        """
        return self.split_by_atlas(sums.T / np.where(self.counts > 0, self.counts, np.nan))

    def compute_region_weights(self) -> Floats:
        """Compute column weights that average within the labeled regions, then across them.

        Returns
        -------
        weights : shape (n_atlases, n_columns)
        """
        weights = np.zeros((len(self._offsets) - 1, len(self.counts)), np.float32)
        for atlas, counts in enumerate(self.split_by_atlas(self.counts)):
            nonempty = np.flatnonzero(counts[:-1])
            weights[atlas, self._offsets[atlas] + nonempty] = 1 / (counts[nonempty] * len(nonempty))
        return weights[:, self.regions].sum(axis=2)

    def split_by_atlas(self, values: np.ndarray) -> list[np.ndarray]:
        """Split the last axis, of length n_all_regions, into one array per atlas."""
        return np.split(values, self._offsets[1:-1], axis=-1)


def mask_zero_maps(nw: Floats) -> Floats:
    """Return `nw` with NaN for the fits whose weights are all zero, which define no ranking.

    Parameters
    ----------
    nw : shape (..., n_regions)

    Returns
    -------
    nw : shape (..., n_regions)
        A copy, in which the rows of such fits are NaN.
    """
    return np.where(np.nansum(nw, axis=-1, keepdims=True) > 0, nw, np.nan)


def compute_z_scores(nw: Floats) -> Floats:
    """Standardize every region's log NW against its distribution in the other fits.

    The region's mean over fits is subtracted, then the map's median over regions, because a map's
    overall scale depends on its fit. The result is standardized by the other fits. For row 0
    those are the permutations, and all rows remain exchangeable, which a test on z requires.

    Parameters
    ----------
    nw : shape (n_fits, n_regions)

    Returns
    -------
    z : shape (n_fits, n_regions)
        NaN for all-zero maps and for regions without variance; all NaN with fewer than 3 maps.
    """
    nw = mask_zero_maps(nw)
    n_fits = int(np.isfinite(nw).any(axis=1).sum())
    if n_fits < 3:
        return np.full_like(nw, np.nan)
    logs = _center_log_weights(nw, nw)
    # Leave-one-out deviation and variance, from those over all fits.
    deviations = logs * n_fits / (n_fits - 1)
    variances = (np.nansum(logs**2, axis=0) - logs * deviations) / (n_fits - 2)
    return deviations / np.sqrt(np.where(variances > 1e-12, variances, np.nan))


def compute_z_against_null(new_nw: Floats, nw: Floats) -> Floats:
    """Compute regional z-scores of additional fits, such as half samples, against permutations.

    Parameters
    ----------
    new_nw : shape (n_new_fits, n_regions)
    nw : shape (n_fits, n_regions)
        Row 0, the observed fit, is ignored.

    Returns
    -------
    z : shape (n_new_fits, n_regions)
    """
    null = mask_zero_maps(nw[1:])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN slices
        std = np.nanstd(_center_log_weights(null, null), axis=0)
    return _center_log_weights(mask_zero_maps(new_nw), null) / np.where(std > 1e-6, std, np.nan)


def _center_log_weights(nw: Floats, reference: Floats) -> Floats:
    """Center log NW by the regions' means in `reference` and by the maps' medians."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN slices
        stacked = np.where(np.nansum(reference, axis=0) > 0, np.vstack([nw, reference]), np.nan)
        floors = MIN_RELATIVE_WEIGHT * np.nanmean(stacked, axis=1, keepdims=True)
        logs = np.log(np.maximum(stacked, floors))
        logs -= np.nanmean(logs[len(nw) :], axis=0)
        logs -= np.nanmedian(logs, axis=1, keepdims=True)
        return logs[: len(nw)] - np.nanmean(logs[len(nw) :], axis=0)
