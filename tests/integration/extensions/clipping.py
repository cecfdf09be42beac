"""A toy fold transformer."""

from dataclasses import dataclass

import numpy as np

from bids_wrapi.confounds.base import ColumnTransformer


@dataclass(frozen=True)
class Clipping(ColumnTransformer):
    low: np.ndarray
    high: np.ndarray

    name = "clip"
    methods = "Each column was clipped to its central 80%."
    state_names = ("clip_low", "clip_high")

    @classmethod
    def fit(cls, training):
        def compute_bounds(block):
            return np.quantile(block.values + block.mean, [0.1, 0.9], axis=0)

        return cls(*training.reduce_columns(compute_bounds))

    def transform(self, block, covariates):
        low, high = self.low[block.columns], self.high[block.columns]
        return block._replace(values=np.clip(block.values + block.mean, low, high) - block.mean)
