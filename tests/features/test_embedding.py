import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from scipy.spatial.distance import squareform

from benchmarks.connectivity import embed_with_nilearn, simulate_fisher_z
from bids_wrapi.features.embedding import (
    EMBEDDING_KINDS,
    Embedding,
    clip_eigenvalues,
    find_complete_nodes,
)
from bids_wrapi.runtime.executor import Executor

N_NODES = 9
UPPER = np.triu_indices(N_NODES, 1)
FISHER_Z = simulate_fisher_z(np.random.default_rng(0), 40, N_NODES)


def to_correlations(fisher_z):
    return squareform(np.tanh(fisher_z)) + np.eye(N_NODES)


def fit_embedding(kind):
    return Embedding.fit(kind, FISHER_Z.__getitem__, np.arange(30), Executor())


def test_transform_logm_matches_scipy():
    expected = linalg.logm(0.9 * to_correlations(FISHER_Z[0]) + 0.1 * np.eye(N_NODES))[UPPER]
    assert_allclose(fit_embedding("logm").transform(FISHER_Z[0]), expected, atol=1e-12)


def test_transform_partial_matches_correlation_of_residuals():
    data = linalg.sqrtm(0.9 * to_correlations(FISHER_Z[0]) + 0.1 * np.eye(N_NODES))
    expected = []
    for pair in zip(*UPPER, strict=True):
        others = np.delete(data, pair, axis=1)
        a, b = (data[:, pair] - others @ np.linalg.lstsq(others, data[:, pair])[0]).T
        expected.append(np.arctanh(a @ b / np.sqrt((a @ a) * (b @ b))))
    assert_allclose(fit_embedding("partial").transform(FISHER_Z[0]), expected, atol=1e-12)


def test_transform_tangent_is_close_to_nilearn():
    matrices = np.array(list(map(to_correlations, FISHER_Z)))
    expected = embed_with_nilearn(matrices, [(np.arange(30), np.arange(30, 40))])

    embedded = np.array(list(map(fit_embedding("tangent").transform, FISHER_Z)))

    # nilearn's reference is the Riemannian mean, which differs from ours in the third order.
    assert np.abs(embedded - expected).max() < 0.02 * expected.std()


@pytest.mark.parametrize("kind", EMBEDDING_KINDS)
def test_transform_new_imputes_a_missing_node_with_little_effect_on_other_edges(kind):
    embedding = fit_embedding(kind)
    is_missing = (UPPER[0] == 2) | (UPPER[1] == 2)
    expected = np.array(list(map(embedding.transform, FISHER_Z[30:])))
    fill_values = np.arange(len(is_missing))

    embedded = np.array(
        [
            embedding.transform_new([(z * ~is_missing, is_missing)], fill_values)
            for z in FISHER_Z[30:]
        ]
    )

    assert (embedded == fill_values)[:, is_missing].all()
    errors = (embedded - expected)[:, ~is_missing]
    assert np.sqrt(np.mean(errors**2)) < 0.25 * expected.std(axis=0).mean()


def test_restore_returns_exported_state_and_rejects_incomplete_state():
    embedding = fit_embedding("tangent")
    arrays = embedding.export_arrays()

    restored = Embedding.restore(arrays, FISHER_Z.shape[1])

    assert (restored.transform(FISHER_Z[0]) == embedding.transform(FISHER_Z[0])).all()
    assert Embedding.restore({}, FISHER_Z.shape[1]) is None
    del arrays["embedding_reference"]
    with pytest.raises(ValueError, match="incomplete"):
        Embedding.restore(arrays, FISHER_Z.shape[1])


def test_clip_eigenvalues_changes_only_indefinite_matrices():
    indefinite = np.random.default_rng(0).normal(size=FISHER_Z.shape[1])
    assert np.linalg.eigvalsh(to_correlations(indefinite))[0] < -0.5
    assert np.linalg.eigvalsh(to_correlations(clip_eigenvalues(indefinite)))[0] >= -0.02
    assert (clip_eigenvalues(FISHER_Z[0]) == FISHER_Z[0]).all()


def test_find_complete_nodes_drops_the_node_that_missing_edges_share():
    is_missing = np.zeros((5, 5), bool)
    is_missing[3, [0, 1]] = True
    assert find_complete_nodes(is_missing | is_missing.T).tolist() == [1, 1, 1, 0, 1]
