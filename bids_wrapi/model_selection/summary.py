"""The scores of a model that can be compared with another model's, or shared between sites."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from bids_wrapi.array_types import Floats, Ints

# The significance level of every verdict.
ALPHA = 0.05
CONSTANT_PREDICTION_SCORES = {
    "auc": 0.5,
    "auc_within_sites": 0.5,
    "r2": 0.0,
    "r2_within_sites": 0.0,
}


@dataclass(frozen=True)
class RegionScores:
    """A model's weights in the regions of one atlas. The last region is `others`.

    Attributes
    ----------
    n_features : shape (n_regions,)
        The number of each region's elements inside the mask.
    nw, z : shape (n_fits, n_regions)
        The normalized weight (the mean absolute weight), and its z score against permutations.
    """

    n_features: Ints
    nw: Floats
    z: Floats


class Score(NamedTuple):
    """A score, its mean over the permutations, and its p-value."""

    value: float
    chance: float
    p: float


@dataclass(frozen=True)
class Summary:
    """A model's scores, without anything about a subject or an element of its maps.

    Attributes
    ----------
    label, title
        The model's name in file names, and in prose.
    n_subjects
    scores
        The primary score is first. Empty for a map that comes from other software.
    regions
        By feature and atlas.
    """

    label: str
    title: str
    n_subjects: int
    scores: dict[str, Score]
    regions: dict[tuple[str, str], RegionScores]

    @property
    def is_above_chance(self) -> bool:
        """Whether the primary score, if any, is significant and beats a constant prediction."""
        return all(
            score.p <= ALPHA and score.value > CONSTANT_PREDICTION_SCORES.get(name, -math.inf)
            for name, score in list(self.scores.items())[:1]
        )
