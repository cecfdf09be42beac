"""A run's region time series, and their correlation matrix."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Bools, Floats
from bids_wrapi.errors import DataError
from bids_wrapi.spaces.named import MIN_NODE_COUNT

# With fewer degrees of freedom, the standard error of a correlation exceeds 0.22.
MIN_DOF = 20
# A region whose residuals are below this fraction of its values is constant but for rounding.
MIN_RELATIVE_SD = 1e-9
# If more than this fraction of the regions are NaN or 0 in a volume, it is censored.
MAX_MISSING_REGION_FRACTION = 0.5


class RegionSeries(NamedTuple):
    """The time series of one run.

    Attributes
    ----------
    names
        The regions.
    values : shape (n_volumes, n_regions)
        NaN where missing.
    is_censored : shape (n_volumes,)
    regressors : shape (n_volumes, n_regressors)
        The confounds and drifts to remove, without a constant.
    """

    names: tuple[str, ...]
    values: Floats
    is_censored: Bools
    regressors: Floats


class Connectome(NamedTuple):
    """The correlations of one run.

    Attributes
    ----------
    matrix : shape (n_regions, n_regions)
        NaN in the row and column of a region that is flat or lacks values.
    n_retained
        The number of volumes that it is computed from.
    """

    matrix: Floats
    n_retained: int


def compute_connectome(series: RegionSeries, path: Path) -> Connectome:
    """Correlate the regions over the retained volumes, after regressing out the regressors.

    Censoring, filtering and confound regression are one least-squares fit, so that none of them
    reintroduces what another has removed. Volumes that are blank in `values` are censored too.

    Parameters
    ----------
    path
        The file to name in a DataError, if too few volumes or regions remain.
    """
    values = series.values
    reason = find_exclusion_reason(series)
    if reason:
        raise DataError(f"{path} {reason}.\nExclude this run with --select or --participant-label.")
    is_retained = _find_retained_volumes(series)
    basis = _orthonormalize(series.regressors[is_retained])
    is_complete = np.isfinite(values[is_retained]).all(axis=0)
    retained = np.where(is_complete, values[is_retained], 0)
    residuals = retained - basis @ (basis.T @ retained)
    norms = np.linalg.norm(residuals, axis=0)
    is_varying = norms > MIN_RELATIVE_SD * np.linalg.norm(retained, axis=0)
    if is_varying.sum() < MIN_NODE_COUNT:
        raise DataError(
            f"{path} has {is_varying.sum()} regions that vary and have a value in every volume; "
            f"{MIN_NODE_COUNT} are required.\nCompute it again, or exclude this run."
        )
    standardized = residuals / np.where(is_varying, norms, np.nan)
    return Connectome(np.clip(standardized.T @ standardized, -1, 1), len(retained))


def find_exclusion_reason(series: RegionSeries) -> str:
    """Return the predicate of a sentence on why a run has too few volumes to correlate, or "".

    Parameters
    ----------
    series
        Its `values` may have no column, if only the censoring and the regressors are known.
    """
    regressors = series.regressors[_find_retained_volumes(series)]
    rank = _orthonormalize(regressors).shape[1]
    if len(regressors) - rank >= MIN_DOF:
        return ""
    return (
        f"has {len(regressors)} usable volumes of {len(series.values)}, and needs {MIN_DOF} more "
        f"than its {1 + regressors.shape[1]} regressors including the mean"
    )


def _find_retained_volumes(series: RegionSeries) -> Bools:
    """Return a mask (n_volumes,) of the volumes that are neither censored nor blank."""
    has_value = np.isfinite(series.values) & (series.values != 0)
    is_present = has_value.any(axis=0)
    n_missing = np.count_nonzero(~has_value[:, is_present], axis=1)
    is_blank: Bools = n_missing > MAX_MISSING_REGION_FRACTION * is_present.sum()
    return ~(series.is_censored | is_blank)


def _orthonormalize(regressors: Floats) -> Floats:
    """Return an orthonormal basis (n_volumes, rank) of a constant and `regressors`."""
    columns = np.column_stack([np.ones(len(regressors)), regressors])
    norms = np.linalg.norm(columns, axis=0)
    scaled = columns / np.where(norms > 0, norms, np.inf)  # squared rotations are about 1e-8
    vectors, lengths, _ = np.linalg.svd(scaled, full_matrices=False)
    return vectors[:, lengths > 1e-10]
