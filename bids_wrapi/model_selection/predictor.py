"""A fitted model in the data's own units, for new samples. It holds no training map."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.confounds.base import ColumnTransformer, compute_site_shifts
from bids_wrapi.confounds.basis import ConfoundBasis
from bids_wrapi.model_selection.site_effects import compute_new_site_variance


class FeatureWeights(NamedTuple):
    """One feature's part of a model.

    Attributes
    ----------
    weights : shape (n_outputs, n_columns)
        On the transformed maps.
    mean : shape (n_columns,)
        The mean training map, in the data's units.
    spread
        The transformed training maps' root-mean-square distance from their mean.
    transformers
        Fitted to all training samples, in the order in which they run.
    """

    weights: Floats
    mean: Floats
    spread: float
    transformers: tuple[ColumnTransformer, ...]

    @property
    def is_standardized(self) -> bool:
        """Whether `weights` are in other units than the data's."""
        return any(transformer.changes_units for transformer in self.transformers)

    def to_data_units(self, weights: Floats) -> Floats:
        """Convert weights (..., n_columns) on the transformed maps to the data's units."""
        for transformer in reversed(self.transformers):
            weights = transformer.to_data_units(weights)
        return weights


@dataclass(frozen=True)
class Predictor:
    """The linear model fitted on all samples, with the confound terms needed for new samples.

    Its output is::

        intercept + weights @ maps + (the columns of `terms`) @ (in_target - in_maps)

    Attributes
    ----------
    features
        By name.
    intercept, mean_output : shape (n_outputs,)
        `mean_output` is that of the mean map with average confounds.
    mean_target
    threshold : shape (n_outputs,), or None in regression
        The predicted class is that of the output furthest above it.
    confounds, site
        `site` is None unless the model removes the sites' means.
    in_maps, in_target : shape (n_term_columns, n_outputs)
        Regression coefficients of the columns of `terms`. `in_maps` is for `weights @ maps`, and
        its effect is subtracted. `in_target` is for a numeric target, and its effect is added back.
    new_site_gain
        The factor on a regression's centered output at a site that is not in `site`.
    """

    features: dict[str, FeatureWeights]
    intercept: Floats
    mean_output: Floats
    mean_target: float
    threshold: Floats | None
    confounds: list[ConfoundBasis]
    site: ConfoundBasis | None
    in_maps: Floats
    in_target: Floats
    new_site_gain: float

    @property
    def terms(self) -> list[ConfoundBasis]:
        """The confounds' bases, and then the site's if there is one."""
        return [*self.confounds, *([self.site] if self.site else [])]

    def estimate_new_site_sd(self) -> Floats:
        """Estimate the SD of the output offset at a site without training samples, (n_outputs,).

        It applies if no --reference samples correct the offset, and is estimated from the errors
        that the training sites would have without their correction. `site` must not be None.
        """
        assert self.site is not None
        columns = self.site.build_columns(self.site.points)
        map_effects = columns @ self.in_maps[-len(columns) :]
        for feature in self.features.values():
            shifts = compute_site_shifts(feature.transformers)
            if shifts is not None:
                map_effects += shifts @ feature.weights.T
        errors = self.new_site_gain * map_effects - columns @ self.in_target[-len(columns) :]
        return np.sqrt(compute_new_site_variance(errors.T)[:, 0])

    def compute_adjustments(self) -> list[tuple[ConfoundBasis, Floats]]:
        """Return each of `terms` with its additive effect on the outputs, (n_points, n_outputs).

        The effects are evaluated at the term's `points`: its knots or categories.
        """
        ends = np.cumsum([len(term.points) for term in self.terms])
        coefficients = np.split(self.in_target - self.in_maps, ends)
        return [
            (term, term.build_columns(term.points) @ effects)
            for term, effects in zip(self.terms, coefficients, strict=False)
        ]
