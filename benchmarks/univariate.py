"""The t map with its family-wise p-values, beside nilearn's permuted_ols on the pain data."""

import argparse
import tempfile
import time
from pathlib import Path

import nibabel as nib
import numpy as np
from joblib import cpu_count
from nilearn.mass_univariate import permuted_ols

from bids_wrapi.analyses.univariate import UnivariateReducer
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.passes import run_reducers
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.stats.regions import Parcellation

N_PERMUTATIONS = 1000


def compute_t_map(maps, target, directory):
    """Compute the t map from an array, including the time to fill the store."""
    rows, columns = np.arange(len(maps)), np.arange(maps.shape[1])
    design = Design(target, 0, rows, rows, 0 * rows)
    targets = permute_targets(design, design.sites, N_PERMUTATIONS, np.random.default_rng(0))
    store = FeatureStore.create(directory / "store", len(maps), columns)
    store.write_rows(0, maps)
    feature = Feature(
        "x", len(columns), (KernelSource(store, 0),), Parcellation([0 * columns], [1]), ("",)
    )
    reducer = UnivariateReducer(design, targets, rows, feature)
    run_reducers([store], [reducer], Executor(cpu_count()))
    return reducer.compute_t_map().t


def main(data):
    """Run the comparison, and print its results."""
    paths = sorted(data.glob("pain/**/*_statmap.nii.gz"))
    maps = np.array([nib.load(path).get_fdata(dtype="f4").ravel() for path in paths])
    maps = maps[:, (np.isfinite(maps) & (maps != 0)).all(axis=0)]
    target = np.array([1.0 * ("heat" in path.name) for path in paths])
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        t = compute_t_map(maps, target, Path(directory))
        middle = time.perf_counter()
    peer = permuted_ols(target[:, None], maps, n_perm=N_PERMUTATIONS, n_jobs=cpu_count())
    seconds, peer_seconds = middle - start, time.perf_counter() - middle
    print(
        f"{maps.shape}: ours {seconds:.2f} s, nilearn {peer_seconds:.1f} s, "
        f"ratio {peer_seconds / seconds:.0f}, max difference in t {abs(t - peer['t']).max():.0e}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with pain/")
    main(parser.parse_args().data)
