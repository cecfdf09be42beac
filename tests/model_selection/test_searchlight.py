import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.spheres import Spheres
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection import searchlight
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.volume import VolumeSpace
from bids_wrapi.stats.regions import Parcellation

GRID = VolumeSpace((3, 3, 2), np.diag([3.0, 3, 3, 1]))
VOXELS = np.delete(np.arange(GRID.size), [0, 4, 7, 9, 10, 15, 16, 17])
ROWS = np.arange(2, 20)


def score_with_scikit_learn(maps, design, folds, targets):
    encoded = design.encode(targets)
    flat = encoded.reshape(-1, len(maps)).T
    outputs, residuals = np.empty((2, *flat.shape))
    for train, test in folds:
        ridge = Ridge(maps.var(axis=0).sum()).fit(maps[train], flat[train])
        outputs[test] = ridge.predict(maps[test]) - flat[train].mean(axis=0)
        residuals[test] = flat[test] - flat[train].mean(axis=0)
    if design.n_classes:
        scores = roc_auc_score(flat > 0, outputs, average=None)
    else:
        scores = np.diag(np.corrcoef(outputs.T, residuals.T), flat.shape[1])
    return scores.reshape(encoded.shape[:2]).mean(axis=1)


@pytest.mark.parametrize(("n_classes", "n_components"), [(0, 2), (2, 1), (3, 1)])
def test_compute_searchlight_matches_scikit_learn(tmp_path, monkeypatch, n_classes, n_components):
    monkeypatch.setattr(searchlight, "MIN_TASK_CENTER_COUNT", 4)
    monkeypatch.setattr(searchlight, "MAX_TASK_CENTER_COUNT", 4)
    rng = np.random.default_rng(0)
    maps = rng.normal(size=(20, len(VOXELS) * n_components)).astype(np.float32)
    target = 1.0 * (ROWS % n_classes) if n_classes else rng.normal(size=len(ROWS))
    design = Design(target, n_classes, ROWS, ROWS, 0 * ROWS)
    folds = make_folds(design, "kfold:3", rng)
    targets = permute_targets(design, design.sites, 2, rng)
    labels = (VOXELS % 2).repeat(n_components)
    sources = []
    for region in (0, 1):  # a store for each region, as under mkl
        store = FeatureStore.create(tmp_path / str(region), 20, np.flatnonzero(labels == region))
        store.write_rows(0, maps)
        sources.append(KernelSource(store, 0))
    parcellation = Parcellation([labels], [2], n_components)
    spheres = Spheres.from_mask(GRID, VOXELS, 4.5)
    feature = Feature("x", len(labels), tuple(sources), parcellation, ("a",), spheres=spheres)
    positions = GRID.compute_positions(VOXELS)
    members = cdist(positions, positions.repeat(n_components, axis=0)) <= 4.5
    used = maps[ROWS].astype(float)
    expected = np.array(
        [score_with_scikit_learn(used[:, m], design, folds, targets) for m in members]
    )

    scorer = searchlight.SphereScorer(design, folds, targets)
    scores = searchlight.compute_searchlight(feature, ROWS, scorer, Executor())

    # The scores are computed in float32.
    assert_allclose(scores.observed, expected[:, 0], atol=1e-5)
    assert_allclose(scores.maxima, expected.max(axis=0), atol=1e-5)
    means = [expected[region == VOXELS % 2].mean(axis=0) for region in (0, 1)]
    assert_allclose(scores.region_means[0].T, means, atol=1e-5)
    n_as_large = (expected.max(axis=0) >= expected[:, :1] - 1e-9)[:, 1:].sum(axis=1)
    assert_allclose(scores.compute_p_fwe(), (1 + n_as_large) / 3)


@pytest.mark.parametrize(("n_classes", "chance"), [(0, 0), (2, 0.5)])
def test_sphere_scorer_gives_constant_columns_chance(n_classes, chance):
    design = Design(1.0 * (ROWS % 2), n_classes, ROWS, ROWS, 0 * ROWS)
    scorer = searchlight.SphereScorer(design, make_folds(design, "loso", None), design.target[None])
    assert scorer.score(np.full((len(ROWS), 2), 0.1), np.array([[0, 1]])).item() == chance
