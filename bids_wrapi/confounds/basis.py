"""Confounds as columns of a regression: indicators for a category, a spline for a number."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from bids_wrapi.array_types import Floats, Ints

# A numeric confound with at most this many distinct values may encode categories. It gets one knot
# per value, provided that there are `GROUPS_PER_VALUE` groups for each value.
MAX_DISCRETE_VALUE_COUNT = 12
GROUPS_PER_VALUE = 10
GROUPS_PER_COLUMN = 3


@dataclass(frozen=True)
class Confound:
    """One variable of the samples.

    Attributes
    ----------
    name
    values : shape (n_samples,)
        Numbers, or indices into `levels`.
    levels
        The names of the categories; empty for a number.
    """

    name: str
    values: Floats
    levels: tuple[str, ...] = ()

    def take(self, rows: Ints) -> "Confound":
        """Select the samples at `rows`."""
        return replace(self, values=self.values[rows])


@dataclass(frozen=True)
class ConfoundBasis:
    """A confound's regressors, fitted to the training samples: one for each of `points`.

    Attributes
    ----------
    name, levels
        As in `Confound`.
    points : shape (n_points,)
        A number's knots, or the indices in `levels` of the categories that occurred.
    means : shape (n_points,)
        Each regressor's training mean.
    """

    name: str
    points: Floats
    means: Floats
    levels: tuple[str, ...] = ()

    @property
    def categories(self) -> list[str]:
        """The names of the categories that occurred in training."""
        return [self.levels[int(point)] for point in self.points] if self.levels else []

    def describe(self) -> str:
        """Return the name and encoding, such as "age (linear)", for the report's methods.

        The encoding is "categories", "linear" or "a natural cubic spline".
        """
        encoding = "a natural cubic spline" if len(self.points) > 2 else "linear"
        return f"{self.name} ({'categories' if self.levels else encoding})"

    def build_columns(self, values: Floats) -> Floats:
        """Evaluate the centered regressors, (n_values, n_points). An unknown category gives 0."""
        if self.levels:
            indicators = values[:, None] == self.points
            return (indicators - self.means) * indicators.any(axis=1, keepdims=True)
        return _evaluate_splines(self.points, values) - self.means


def fit_confound_bases(confounds: Sequence[Confound], groups: Ints) -> list[ConfoundBasis]:
    """Fit each confound's basis (categories or spline knots) to the training samples.

    Parameters
    ----------
    confounds
    groups : shape (n_train,)
        The number of spline knots grows with the fourth root of the number of groups. Knots beyond
        the first two are added only up to a total of one regressor per `GROUPS_PER_COLUMN` groups.
        The total can exceed that limit: every confound is included, a categorical one with all its
        categories, and a discrete one with one knot per value (see `MAX_DISCRETE_VALUE_COUNT`).

    Returns
    -------
    bases
        One for each of `confounds`, in the same order.
    """
    n_groups = len(np.unique(groups))
    distinct_values = [np.unique(confound.values) for confound in confounds]
    n_splines = sum(
        not confound.levels and len(points) > 2
        for confound, points in zip(confounds, distinct_values, strict=True)
    )
    n_available_columns = n_groups // GROUPS_PER_COLUMN - len(confounds)
    n_knots = 2 + min(round(n_groups**0.25), max(n_available_columns // max(n_splines, 1), 0))
    max_value_count = max(n_knots, min(MAX_DISCRETE_VALUE_COUNT, n_groups // GROUPS_PER_VALUE))

    bases = []
    for confound, points in zip(confounds, distinct_values, strict=True):
        if not confound.levels and len(points) > max_value_count:
            points = _select_knots(confound.values, points, n_knots)
        basis = ConfoundBasis(confound.name, points, np.zeros(len(points)), confound.levels)
        bases.append(replace(basis, means=basis.build_columns(confound.values).mean(axis=0)))
    return bases


def build_confound_matrix(
    bases: Sequence[ConfoundBasis], values: Sequence[Floats], n_rows: int
) -> Floats:
    """Evaluate each basis at its confound's values, and concatenate the regressor columns.

    Parameters
    ----------
    bases
    values : arrays of shape (n_rows,)
        One for each basis.
    n_rows
        The number of samples, which determines the result's shape if `bases` is empty.

    Returns
    -------
    columns : shape (n_rows, n_columns)
    """
    parts = [basis.build_columns(variable) for basis, variable in zip(bases, values, strict=True)]
    return np.hstack([np.empty((n_rows, 0)), *parts])


def _select_knots(values: Floats, distinct: Floats, n_knots: int) -> Floats:
    """Return `n_knots` evenly spaced quantiles of `values`, or of `distinct` if any coincide."""
    quantiles = np.linspace(0, 1, n_knots)
    knots = np.quantile(values, quantiles)
    return knots if np.diff(knots).min() > 0 else np.quantile(distinct, quantiles)


def _evaluate_splines(knots: Floats, values: Floats) -> Floats:
    """Evaluate the cardinal natural cubic splines of `knots`, shape (n_values, n_knots).

    Spline k is 1 at knot k and 0 at the other knots. Outside the knots' range it is extrapolated
    linearly, with the slope between the first and last knots, since the derivative at a boundary
    knot is too noisy. A single knot gives a column of ones.
    """
    if len(knots) == 1:
        return np.ones((len(values), 1))
    clipped, identity = np.clip(values, knots[0], knots[-1]), np.eye(len(knots))
    extension = np.outer(values - clipped, identity[-1] - identity[0]) / (knots[-1] - knots[0])
    return _build_cardinal_splines(tuple(knots))(clipped) + extension


@lru_cache(maxsize=256)
def _build_cardinal_splines(knots: tuple[float, ...]) -> Callable[[Floats], Floats]:
    """Return a function that evaluates the cardinal natural cubic splines of `knots`."""
    from scipy.interpolate import CubicSpline

    return CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
