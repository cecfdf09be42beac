"""The independent random streams of an analysis."""

import zlib
from enum import Enum

import numpy as np


class RandomStream(Enum):
    """One stream for each purpose, so that no draw depends on which others were made.

    The values seed the streams: changing one changes every result that was published with it.
    """

    PERMUTATIONS = "permutations"
    FOLDS = "folds"
    INNER_FOLDS = "inner folds"
    BASELINES = "baselines"
    HALF_SAMPLES = "halves"
    MIXED_SITE_SPLITS = "mixes"
    SIGN_FLIPS = "flips"
    SUBJECT_MEANS = "subject means"

    def make_generator(self, seed: int) -> np.random.Generator:
        """Create the stream's generator for the value of --seed."""
        return np.random.default_rng([seed, zlib.crc32(self.value.encode())])
