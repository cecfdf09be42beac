"""New subjects' maps as rows in a saved model's mask."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.errors import DataError
from bids_wrapi.features.extremes import MAX_DISTANCE_RATIO
from bids_wrapi.features.mask import Mask
from bids_wrapi.features.messages import format_exclusion, format_files
from bids_wrapi.features.prepared import PreparedMap
from bids_wrapi.features.scales import MAX_GAIN, MIN_VALUE_COUNT

# In most of the mask, the mean of lesion probability maps is below this.
MAX_SPARSE_MEAN = 0.2


@dataclass
class NewRowReader:
    """Read new samples as rows of a saved model's feature.

    A connectome passes through the mask's embedding.
    Missing values are replaced by the training mean, and so add nothing to the output.
    Reading a row fills its entry of `missing_weight`, and records its norm for
    `validate_values`.

    Parameters
    ----------
    mean : shape (n_columns,)
    weights : shape (n_outputs, n_columns)
    """

    samples: Sequence[Sequence[PreparedMap]]
    mask: Mask
    fwhm: float
    mean: Floats
    weights: Floats

    def __post_init__(self) -> None:
        magnitudes = np.abs(self.weights).sum(axis=0, dtype=float)
        magnitudes = self.mask.split_components(magnitudes).sum(axis=0)
        magnitudes = magnitudes if magnitudes.any() else np.ones(len(magnitudes))
        self._weight_fractions = magnitudes / magnitudes.sum()
        self.missing_weight = np.zeros(len(self.samples))
        self._norms = np.zeros(len(self.samples))

    def __call__(self, row: int) -> Floats:
        """Return the smoothed mean map of sample `row`, shape (n_columns,), and record its norm."""
        mask = self.mask
        total: Floats = np.zeros(len(self.mean))
        connectomes = []
        for prepared in self.samples[row]:
            finite, covered = prepared.load_coverage()
            is_missing = ~(covered if mask.zero_is_gap else finite)[mask.voxels]
            missing_weight = self._weight_fractions[is_missing].sum()
            self.missing_weight[row] = max(self.missing_weight[row], missing_weight)
            flat = prepared.load_values() * mask.coverage
            if mask.embedding:
                connectomes.append((mask.to_columns(flat), is_missing))
                continue
            flat[:, mask.voxels[is_missing]] = mask.split_components(self.mean)[:, is_missing]
            total += mask.to_columns(mask.space.smooth_map(flat, self.fwhm))
        total /= len(self.samples[row])
        if mask.embedding:
            total = mask.embedding.transform_new(connectomes, self.mean)
        self._norms[row] = np.linalg.norm(total)
        return total

    def validate_values(self, feature: str, distances: Floats, spread: float) -> None:
        """Raise DataError for new maps with extreme values or in other units.

        Call it once all rows have been read.

        Parameters
        ----------
        distances : shape (n_samples,), from the training mean, over the training maps' RMS distance
        spread : that RMS distance in the maps' units, or 0 if the columns are standardized
        """
        # E|x|^2 = |mean|^2 + spread^2. Smaller units move a map by at most |mean|.
        expected_norm = np.hypot(np.linalg.norm(self.mean.astype(float)), spread)
        is_small = self._norms < expected_norm / MAX_GAIN
        is_small &= len(self.mean) >= MIN_VALUE_COUNT
        maps: list[PreparedMap] = []
        details: list[str] = []
        for row in np.flatnonzero(is_small | (distances > MAX_DISTANCE_RATIO)).tolist():
            if all(map(self._is_lesion_map, self.samples[row])):
                continue
            detail = (
                f"{distances[row]:.3g} times as far from the training mean as a training map, and "
                f"{self._norms[row] / (expected_norm or np.nan):.3g} times as large"
            )
            maps += self.samples[row]
            details += [detail] * len(self.samples[row])
        if maps:
            raise DataError(
                f"{len(maps)} maps of {feature} have extreme values, or are not in the same units "
                f"as the saved model's.\n{format_files(maps, details)}Check their values, units "
                f"and space, or {format_exclusion(prepared.participant_id for prepared in maps)}."
            )

    def _is_lesion_map(self, prepared: PreparedMap) -> bool:
        """Return whether it is a probability map in a sparse model, whose norm is unbounded."""
        has_sparse_mean = np.median(np.abs(self.mean)) < MAX_SPARSE_MEAN
        is_probability = 1 / MAX_GAIN < prepared.peak <= 1.001 and not self.mask.zero_is_gap
        is_spatial = self.mask.space.is_spatial
        return bool(is_spatial and is_probability and (has_sparse_mean or prepared.is_binary))
