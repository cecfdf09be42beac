"""The group test of statistics that were computed within subjects (Stelzer et al. 2013).

Its null hypothesis is that no subject's maps carry information about the target.
"""

import warnings
from collections.abc import Sequence

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.stats.intervals import Interval


def shuffle_permutations(values: Sequence[Floats], rng: np.random.Generator) -> Floats:
    """Reorder each subject's permutations independently, so that their combinations are random.

    Subjects with one design and one seed draw the same permutations. Combined in that order, a
    permutation that preserves one subject's signal would preserve everyone's.

    Parameters
    ----------
    values : for each subject, shape (n_fits, ...)
        Row 0 is of the observed target, and stays first.

    Returns
    -------
    shuffled : shape (n_subjects, n_fits, ...)
    """
    return np.array([rows[np.append(0, 1 + rng.permutation(len(rows) - 1))] for rows in values])


def average_subjects(shuffled: Floats) -> Floats:
    """Average the result of `shuffle_permutations` over the subjects that have a value.

    Returns
    -------
    means : shape (n_fits, ...)
        The observed mean, and then a sample of its null distribution.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN slices
        return np.nanmean(shuffled, axis=0)


def compute_mean_interval(scores: Floats, low: float, high: float) -> Interval:
    """Compute Student's 95% confidence interval of the mean score in the population.

    Parameters
    ----------
    scores : shape (n_subjects,)
    low, high
        The score's range, to which the interval is clipped.
    """
    from scipy.special import stdtrit

    if len(scores) < 2 or not np.ptp(scores) > 0:
        return Interval()
    margin = stdtrit(len(scores) - 1, 0.975) * scores.std(ddof=1) / np.sqrt(len(scores))
    return Interval(max(scores.mean() - margin, low), min(scores.mean() + margin, high))
