"""The searchlight's scores: a cross-validated ridge model in each sphere, for every permutation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.features.feature import Feature
from bids_wrapi.features.store import read_columns
from bids_wrapi.model_selection.batch_scores import AucScorer, CorrelationScorer
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import Fold
from bids_wrapi.runtime.checkpoints import CheckpointKey
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.solvers.local_ridge import LocalRidge

# The size of one array of a batch of spheres, which should stay in cache.
MAX_BATCH_VALUE_COUNT = 100_000
# The number of centers times samples, and times fits, in one task.
MAX_TASK_VALUE_COUNT = 500_000
MIN_TASK_CENTER_COUNT = 32
MAX_TASK_CENTER_COUNT = 2048
# Scores are computed in float32, and those of equal targets must tie.
TIE_TOLERANCE = 1e-5


class SearchlightScores(NamedTuple):
    """The result of a searchlight. Fit 0 is that of the observed target.

    Attributes
    ----------
    metric, chance
        "auc" or "r", and its value for constant outputs.
    observed : shape (n_elements,)
    maxima : shape (n_fits,)
        The largest score of any sphere.
    region_means : for each atlas, shape (n_fits, n_regions)
        The mean score of the spheres whose centers lie in the region.
    """

    metric: str
    chance: float
    observed: Floats
    maxima: Floats
    region_means: list[Floats]

    def compute_p_fwe(self) -> Floats:
        """Return each sphere's family-wise p-value, (n_elements,); NaN without permutations."""
        null = np.sort(self.maxima[1:])
        n_as_large = len(null) - np.searchsorted(null, self.observed - TIE_TOLERANCE)
        return (1 + n_as_large) / (1 + len(null) if len(null) else np.nan)


class SphereScorer:
    """Scores sets of columns on a model's folds, confounds and permutations.

    Parameters
    ----------
    design, folds
    targets : shape (n_fits, n_samples)
    """

    def __init__(self, design: Design, folds: Sequence[Fold], targets: Floats) -> None:
        n_fits, n_samples = targets.shape
        regressor = design.fit_confound_regressor(n_samples)
        nuisance = np.empty((n_samples, 0)) if regressor is None else regressor.nuisance
        encoded = design.encode(targets)
        self.ridge = LocalRidge(folds, nuisance, encoded.reshape(-1, n_samples).T)
        self.metric: AucScorer | CorrelationScorer
        if design.n_classes:
            self.metric = AucScorer(encoded, design.sites)
        else:
            self.metric = CorrelationScorer(self.ridge.compute_held_out_targets(), design.sites)
        self.n_fits = n_fits
        self._n_targets = n_fits * encoded.shape[1]

    def score(self, maps: Floats, members: Ints) -> Floats:
        """Return each set's score for each fit, shape (n_sets, n_fits).

        Parameters
        ----------
        maps : shape (n_samples, n_columns)
        members : shape (n_sets, max_set_size)
            Column indices. A smaller set ends with -1.
        """
        residuals = self.ridge.residualize(maps)
        # What remains of a constant column is rounding error, which must not be scaled up.
        is_varying = (residuals**2).sum(axis=0) > 1e-20 * (maps**2).sum(axis=0)
        columns = np.zeros((maps.shape[1] + 1, len(maps)))  # row -1 is the padding
        columns[:-1] = (residuals * is_varying).T
        sizes = np.count_nonzero(members >= 0, axis=1)
        order = np.argsort(sizes, kind="stable")
        width = max(members.shape[1], self._n_targets // 2)
        batch_size = max(MAX_BATCH_VALUE_COUNT // (len(maps) * width), 1)
        scores = np.empty((len(members), self.n_fits))
        for start in range(0, len(members), batch_size):
            batch = order[start : start + batch_size]
            outputs = self.ridge.predict(columns[members[batch, : sizes[batch].max()]])
            scores[batch] = self.metric.score(outputs)
        return scores


def compute_searchlight(
    feature: Feature,
    rows: Ints,
    scorer: SphereScorer,
    executor: Executor,
    key: CheckpointKey = (),
    label: str = "",
) -> SearchlightScores:
    """Score all `spheres` of a feature at its smallest smoothing, without storing permuted maps.

    Parameters
    ----------
    rows : shape (n_samples,)
        The samples' indices in the stores.
    key, label
        The checkpoint key and the progress label.
    """
    spheres = feature.spheres
    assert spheres is not None
    parcellation = feature.parcellation
    n_components = parcellation.n_components
    stores = feature.get_stores(feature.fwhms[0])

    def score_centers(centers: slice) -> tuple[Floats, Floats, Ints, Floats]:
        elements = spheres.find_members(centers)
        members = elements[:, :, None] * n_components + np.arange(n_components)
        members = members.reshape(len(elements), -1)
        columns = np.unique(members[members >= 0])
        maps = read_columns(stores, rows, columns)
        if feature.is_standardized:
            maps /= np.where(np.ptp(maps, axis=0) > 0, maps.std(axis=0), np.inf)
        scores = scorer.score(maps, np.where(members >= 0, np.searchsorted(columns, members), -1))
        center_columns = n_components * (centers.start + np.arange(len(elements)))
        regions, indices = parcellation.index_regions(center_columns)
        membership = (indices == np.arange(len(regions))[:, None, None]).sum(axis=2)
        return scores[:, 0].copy(), scores.max(axis=0), regions, n_components * membership @ scores

    size = MAX_TASK_VALUE_COUNT // max(len(rows), scorer.n_fits // 4)
    size = int(np.clip(size, MIN_TASK_CENTER_COUNT, MAX_TASK_CENTER_COUNT))
    tasks = [slice(start, start + size) for start in range(0, len(spheres.positions), size)]
    observed = []
    maxima = np.full(scorer.n_fits, -np.inf)
    region_sums = np.zeros((len(parcellation.counts), scorer.n_fits))
    for scores, largest, regions, sums in executor.map_checkpointed(
        score_centers, tasks, key, label
    ):
        observed.append(scores)
        np.maximum(maxima, largest, out=maxima)
        region_sums[regions] += sums
    metric = scorer.metric
    region_means = parcellation.compute_means(region_sums)
    return SearchlightScores(
        metric.name, metric.chance, np.concatenate(observed), maxima, region_means
    )
