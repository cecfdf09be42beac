"""Tests of the agreement between models' region rankings.

They need only the models' summaries, so they serve both `comparison` and bids_wrapi-compare.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_wrapi.array_types import Floats
from bids_wrapi.model_selection.summary import ALPHA, RegionScores, Summary
from bids_wrapi.stats import rankings
from bids_wrapi.stats.pvalues import CorrectedTest, PermutationTest, correct_by_max_statistic
from bids_wrapi.stats.regions import mask_zero_maps

# The label of a test of all models together.
ALL_MODELS = "all"


class Verdict(StrEnum):
    """The conclusion on a pair of models; the value is its text in comparisons.tsv."""

    SIMILAR = "similar"
    DIFFERENT = "different"
    BOTH = "similar with differences"
    UNDECIDED = "cannot tell"


class JointStatistics(NamedTuple):
    """The statistics that need the maps of all subgroups.

    Attributes
    ----------
    regions : shape (1 + n_subgroups, n_regions, n_flips)
        Of a difference among all subgroups, and then between each and the rest.
    pairs : shape (n_pairs, n_flips)
        Of a difference within each pair.
    mixed
        For each pair, the distance between the two sides of each mixed-site split.
    """

    regions: Floats
    pairs: Floats
    mixed: Sequence[Floats]


class AdjustedTest(NamedTuple):
    """The p-values and z score of a test from shared slopes, whose null draws are not stored."""

    p: float
    p_fwe: float
    z: float


@dataclass(frozen=True)
class Comparison:
    """The tests of one pair of models, corrected over all pairs.

    Attributes
    ----------
    a, b
    n_regions, n_tied
        The number of labeled regions that both rank, and of those with tied weights.
    distance, far_distance
        The ranking distance by nw, tested for being small and for being large.
    distance_z
        The ranking distance by z, tested for being small.
    mixed : shape (n_splits,)
        The distance between the two sides of each mixed-site split.
    difference
        The test of a difference in the maps' association with the target.
    """

    a: Summary
    b: Summary
    n_regions: int
    n_tied: int
    distance: CorrectedTest
    far_distance: CorrectedTest
    distance_z: CorrectedTest
    mixed: Floats
    difference: CorrectedTest | AdjustedTest

    @property
    def is_similar(self) -> bool:
        """Whether the rankings agree significantly, and both models predict above chance."""
        return self.distance_z.p_fwe <= ALPHA and self.a.is_above_chance and self.b.is_above_chance

    @property
    def is_different(self) -> bool:
        """Whether the difference is significant."""
        return self.difference.p_fwe <= ALPHA

    @property
    def verdict(self) -> Verdict:
        """The combination of `is_similar` and `is_different`."""
        if self.is_different:
            return Verdict.BOTH if self.is_similar else Verdict.DIFFERENT
        return Verdict.SIMILAR if self.is_similar else Verdict.UNDECIDED


class AgainstRest(NamedTuple):
    """The tests of one model against the consensus of the others, corrected over the models."""

    model: Summary
    distance_z: CorrectedTest
    difference: CorrectedTest | AdjustedTest


@dataclass(frozen=True)
class Agreement:
    """All tests of agreement and difference between models, in one feature and atlas.

    Tests of a difference are NaN without `JointStatistics` or shared slopes.

    Attributes
    ----------
    feature, atlas, models, pairs, against_rest
    distance_z
        The mean over pairs.
    p_different
        Tests whether the subgroups differ at all.
    regional_differences
        The test in each labeled region, for `ALL_MODELS` and, with more than two models, for each
        label against the rest. They are corrected as one family.
    """

    feature: str
    atlas: str
    models: list[Summary]
    pairs: list[Comparison]
    against_rest: list[AgainstRest]
    distance_z: PermutationTest
    p_different: float
    regional_differences: Mapping[str, Sequence[CorrectedTest | AdjustedTest]]

    @property
    def agrees(self) -> bool:
        """Whether the mean distance is significantly small, and two or more models beat chance."""
        return self.distance_z.p <= ALPHA and sum(m.is_above_chance for m in self.models) > 1

    @property
    def has_z(self) -> bool:
        """Whether there are permutations from which to compute z."""
        return not math.isnan(self.distance_z.value)

    def get_scores(self, model: Summary) -> RegionScores:
        """Return a model's regional scores in this feature and atlas."""
        return model.regions[self.feature, self.atlas]

    def build_distance_matrix(self) -> pd.DataFrame:
        """Return the models' square matrix of ranking distances: by z, or else by mean |weight|."""
        labels = [model.label for model in self.models]
        distances = [
            (pair.distance_z if self.has_z else pair.distance).value for pair in self.pairs
        ]
        upper = np.zeros((len(labels), len(labels)))
        upper[np.triu_indices(len(labels), 1)] = distances
        return pd.DataFrame(upper + upper.T, labels, labels)


def compare_models(
    models: list[Summary], feature: str, atlas: str, joint: JointStatistics | None = None
) -> Agreement:
    """Test whether models' region rankings agree and, given `joint`, whether their effects differ.

    Parameters
    ----------
    models
        Two or more, with the same regions and equally many permutations.
    feature, atlas
        The key of their `regions`.
    """
    scores = [model.regions[feature, atlas] for model in models]
    weights = mask_zero_maps(np.array([item.nw[:, :-1] for item in scores]))
    z = np.array([item.z[:, :-1] for item in scores])
    n_models, _, n_regions = z.shape
    pairs = list(combinations(range(n_models), 2))
    distance = rankings.compute_ranking_distances(weights)[np.triu_indices(n_models, 1)]
    distance_z = rankings.compute_ranking_distances(z)[np.triu_indices(n_models, 1)]
    joint = joint or JointStatistics(
        np.full((1 + n_models, n_regions, 1), np.nan),
        np.full((len(pairs), 1), np.nan),
        [np.empty(0)] * len(pairs),
    )
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # all-NaN slices
        mean_distance = np.nanmean(distance_z, axis=0)
        mean_differences = np.nanmean(joint.regions, axis=1)

    # The cube root of a mean square is nearly normal, so small regions do not dominate the null.
    pair_tests = zip(
        correct_by_max_statistic(distance, larger_is_better=False),
        correct_by_max_statistic(distance),
        correct_by_max_statistic(distance_z, larger_is_better=False),
        joint.mixed,
        correct_by_max_statistic(np.cbrt(joint.pairs)),
        strict=True,
    )
    comparisons = []
    for (a, b), tests in zip(pairs, pair_tests, strict=True):
        n_shared = int(np.isfinite(weights[a, 0] + weights[b, 0]).sum())
        n_tied = rankings.count_ties(weights[a, 0]) + rankings.count_ties(weights[b, 0])
        comparisons.append(Comparison(models[a], models[b], n_shared, n_tied, *tests))

    # Cochran's Q misses one deviating subgroup among many, and the tests against the rest miss
    # many small differences. The maximum of them all misses neither.
    differences = correct_by_max_statistic(np.cbrt(mean_differences))
    rest_distances = correct_by_max_statistic(_compute_distances_to_rest(z), larger_is_better=False)
    labels = [ALL_MODELS]
    if n_models > 2:
        labels += [model.label for model in models]
    regional = correct_by_max_statistic(np.cbrt(np.vstack(list(joint.regions[: len(labels)]))))
    return Agreement(
        feature=feature,
        atlas=atlas,
        models=models,
        pairs=comparisons,
        against_rest=list(map(AgainstRest, models, rest_distances, differences[1:])),
        distance_z=PermutationTest(mean_distance, larger_is_better=False),
        p_different=float(np.fmin.reduce([test.p_fwe for test in differences])),
        regional_differences={
            label: regional[i * n_regions : (i + 1) * n_regions] for i, label in enumerate(labels)
        },
    )


def _compute_distances_to_rest(z: Floats) -> Floats:
    """Return the ranking distance (n_models, n_fits) of each model's z from the others' mean z.

    `z` has shape (n_models, n_fits, n_regions).
    """
    is_known = ~np.isnan(z)  # models may lack different regions
    filled = np.nan_to_num(z)
    n_others = is_known.sum(axis=0) - is_known
    others = (filled.sum(axis=0) - filled) / np.where(n_others > 0, n_others, np.nan)
    return np.array(list(map(rankings.compute_ranking_distance, z, others)))
