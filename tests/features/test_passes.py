"""Pass 1 over a feature store."""

import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from bids_wrapi.features.passes import compute_linear_kernels
from bids_wrapi.features.store import BLOCK_WIDTH, FeatureStore
from bids_wrapi.runtime.executor import Executor


def _centered_kernel(maps):
    centered = maps - maps.mean(axis=0, dtype=float)
    return centered @ centered.T


def test_compute_linear_kernels_is_exact_for_large_mean_and_any_core_count(tmp_path):
    maps = (1e4 + np.random.default_rng(0).normal(size=(9, 2 * BLOCK_WIDTH + 5))).astype("f4")
    store = FeatureStore.create(tmp_path / "store", 9, np.arange(maps.shape[1]))
    for row in reversed(range(9)):
        store.write_rows(row, maps[row : row + 1])
    centered = maps.astype(float) - maps.mean(axis=0, dtype=float)

    kernel = compute_linear_kernels([store], Executor(1))[0]

    assert_allclose(kernel, centered @ centered.T, rtol=1e-10)
    assert_array_equal(compute_linear_kernels([store], Executor(3))[0], kernel)


def test_compute_linear_kernels_matches_untiled_product(tmp_path, monkeypatch):
    maps = np.random.default_rng(0).normal(size=(11, 2 * BLOCK_WIDTH + 5)).astype("f4")
    store = FeatureStore.create(tmp_path / "store", 11, np.arange(maps.shape[1]))
    store.write_rows(0, maps)
    monkeypatch.setattr("bids_wrapi.features.passes.MIN_TILE_SIZE", 2)
    assert_allclose(
        compute_linear_kernels([store], Executor(2))[0], _centered_kernel(maps), atol=1e-9
    )
