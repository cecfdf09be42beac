"""The searchlight beside nilearn's SearchLight on the pain data, and its false-positive rates."""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from joblib import cpu_count

from benchmarks.consortium import LINKED
from benchmarks.measuring import print_row, start_table
from benchmarks.scenarios import NO_SIGNAL, plan_simulated
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.searchlight import Searchlight
from bids_wrapi.config import Settings
from bids_wrapi.features.assembly import create_empty_feature
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.features.spheres import DEFAULT_RADIUS_MM, Spheres
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.permutations import permute_targets
from bids_wrapi.model_selection.searchlight import SphereScorer, compute_searchlight
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.volume import VolumeSpace
from bids_wrapi.stats.regions import Parcellation

NULL_SCENARIOS = NO_SIGNAL | LINKED
NULL_NAMES = (
    "one map a subject, diagnosis",
    "one map a subject, age",
    "twins, diagnosis",
    "target and images differ by site, age",
    "conditions within subject",
    "motion differs between conditions",
    "curved confound, numbers",
    "curved confound, classes",
    "site and confounds, harmonize mean, classes",
    "site and confounds, harmonize combat, cv site, numbers",
)


def collect_searchlight_p_values(scenario, seed, n_permutations=39):
    """Simulate and analyze a study, and return the pooled model's p-values of each kind."""
    defaults = {"target": scenario.study.driver, "site": "site", "localize": ("none",)}
    options = {"n_permutations": n_permutations, "seed": seed, "machine": "ridge"}
    settings = Settings(**defaults | scenario.options | options)
    simulated = replace(scenario, voxel_mm=20).simulate(seed)
    anatomy = simulated.anatomy
    plan = plan_simulated(simulated, settings)
    plan = replace(plan, models=plan.models[:1])
    with tempfile.TemporaryDirectory() as directory:
        feature = create_empty_feature(
            "gm", len(simulated.maps), anatomy.voxels, [anatomy.atlas], plan, Path(directory)
        )
        feature.stores[0].write_rows(0, simulated.maps)
        spheres = Spheres.from_mask(anatomy.atlas.space, anatomy.voxels, None)
        features = [replace(feature, spheres=spheres)]
        model = run_analyses(plan, features, Executor(), [Searchlight])[0]
    record = model.get_analysis(Searchlight)
    columns = pd.DataFrame(model.region_columns["gm", "AAL"])
    return {
        "any sphere": record.scores["gm"].compute_p_fwe().min(),
        "any region": columns["p_searchlight_fwe"].min(),
        "one region": columns["p_searchlight"].dropna().iloc[0],
    }


def print_false_positive_rates(n_trials):
    """Print how often each p-value is at most 0.05 in studies without signal."""
    for index, name in enumerate(NULL_NAMES):
        trials = [collect_searchlight_p_values(NULL_SCENARIOS[name], s) for s in range(n_trials)]
        rates = (pd.DataFrame(trials) <= 0.05).mean()
        if not index:
            start_table("design", *rates.index)
        print_row(name, *(f"{rate:.1%}" for rate in rates))


def run_ours(maps, design, folds, grid, voxels, n_permutations):
    """Return the scores of all spheres, including the time to fill the store."""
    columns = np.arange(len(voxels))
    targets = permute_targets(design, design.sites, n_permutations, np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as directory:
        store = FeatureStore.create(Path(directory) / "store", len(maps), columns)
        store.write_rows(0, maps[:, voxels])
        sources, parcellation = (KernelSource(store, 0),), Parcellation([0 * columns], [1])
        spheres = Spheres.from_mask(grid, voxels, DEFAULT_RADIUS_MM)
        feature = Feature("x", len(columns), sources, parcellation, ("",), spheres=spheres)
        scorer = SphereScorer(design, folds, targets)
        return compute_searchlight(feature, np.arange(len(maps)), scorer, Executor(cpu_count()))


def run_nilearn(maps, design, folds, grid, voxels, centers):
    """Return nilearn's scores at `centers`, with its default estimator."""
    from nilearn.decoding import SearchLight

    def to_mask(indices):
        return grid.to_image(np.isin(np.arange(grid.size), indices).astype(np.uint8))

    peer = SearchLight(
        to_mask(voxels),
        to_mask(centers),
        DEFAULT_RADIUS_MM,
        n_jobs=cpu_count(),
        scoring="roc_auc",
        cv=folds,
    )
    return peer.fit(grid.to_image(maps), design.target).scores_.ravel("F")[centers]


def compare_speed(data, n_permutations, n_peer_spheres, slices):
    """Time ours in full, and extrapolate nilearn's from two samples of the spheres."""
    paths = sorted(data.glob("pain/**/*_statmap.nii.gz"))
    images = list(map(nib.load, paths))
    grid = VolumeSpace(images[0].shape, images[0].affine)
    maps = np.array(
        [image.get_fdata(dtype="f4", caching="unchanged").ravel("F") for image in images]
    )
    maps = np.nan_to_num(maps)
    voxels = np.flatnonzero((maps != 0).all(axis=0))
    if slices:
        heights = voxels // (grid.shape[0] * grid.shape[1]) - grid.shape[2] // 2
        voxels = voxels[(heights >= 0) & (heights < slices)]
    subjects = pd.factorize(np.array([path.name.partition("_")[0] for path in paths]))[0]
    target = np.array([1.0 * ("heat" in path.name) for path in paths])
    design = Design(target, 2, subjects, subjects, 0 * subjects)
    rng = np.random.default_rng(0)
    start_table("folds", "ours, all spheres", "nilearn, extrapolated", "ratio", "r of the maps")
    for cv in ("kfold:5", "loso"):
        folds = make_folds(design, cv, rng)
        start = time.perf_counter()
        ours = run_ours(maps, design, folds, grid, voxels, n_permutations)
        seconds = time.perf_counter() - start
        run_nilearn(maps, design, folds, grid, voxels, voxels[:8])  # starts its workers
        timings = []
        for count in (n_peer_spheres // 4, n_peer_spheres):
            indices = np.sort(rng.choice(len(voxels), count, replace=False))
            start = time.perf_counter()
            peer = run_nilearn(maps, design, folds, grid, voxels, voxels[indices])
            timings.append(time.perf_counter() - start)
        # The difference excludes nilearn's fixed costs.
        peer_seconds = np.diff(timings)[0] / (count - count // 4) * len(voxels)
        r = np.corrcoef(peer, ours.observed[indices])[0, 1]
        times = f"{seconds:.0f} s", f"{peer_seconds:,.0f} s"
        print_row(cv, *times, f"{peer_seconds / seconds:.0f}", f"{r:.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory with pain/")
    parser.add_argument("--n-permutations", type=int, default=100, help="ours; nilearn has none")
    parser.add_argument("--peer-spheres", type=int, default=400, help="how many nilearn scores")
    parser.add_argument("--slices", type=int, default=0, help="use only this many axial slices")
    parser.add_argument("--null-trials", type=int, default=0, help="measure false-positive rates")
    arguments = parser.parse_args()
    if arguments.null_trials:
        print_false_positive_rates(arguments.null_trials)
    if arguments.data:
        compare_speed(
            arguments.data, arguments.n_permutations, arguments.peer_spheres, arguments.slices
        )
