"""The tangent embedding beside nilearn's, the measures' scores on ABIDE, and the network test."""

import argparse
import logging
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from joblib import cpu_count
from sklearn.base import BaseEstimator

from benchmarks.measuring import measure, print_comparison, print_row, start_comparison, start_table
from bids_wrapi.analyses.connectome import ConnectomeWeights
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.plan import make_plan
from bids_wrapi.analyses.regions import compute_z_p_values
from bids_wrapi.api import analyse
from bids_wrapi.config import Settings
from bids_wrapi.confounds.tangent import embed_fold
from bids_wrapi.features.assembly import create_empty_feature
from bids_wrapi.features.embedding import SHRINKAGE
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.design import Design
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.atlas import Atlas
from bids_wrapi.spaces.named import ConnectomeSpace, name_columns, to_fisher_z
from bids_wrapi.spaces.registry import open_map
from bids_wrapi.stats.regions import compute_z_scores

KINDS = ("correlation", "partial", "logm", "tangent")


class PrecomputedCovariance(BaseEstimator):
    """Passes a ready-made matrix to ConnectivityMeasure, which so has no covariance to estimate."""

    def fit(self, matrix):
        """Shrink the matrix as we do."""
        self.covariance_ = (1 - SHRINKAGE) * matrix + SHRINKAGE * np.eye(len(matrix))
        return self


def simulate_series(rng, n_nodes, n_volumes=80, coupling=0.0):
    """Simulate a run with three networks, and with `coupling` between its first two nodes."""
    series = rng.normal(size=(n_volumes, n_nodes))
    series += 0.7 * rng.normal(size=(n_volumes, 3))[:, np.arange(n_nodes) % 3]
    series[:, 1] += coupling * series[:, 0]
    return series


def simulate_fisher_z(rng, n_samples, n_nodes):
    """Simulate the edges of unrelated samples, shape (n_samples, n_edges)."""
    matrices = np.array([np.corrcoef(simulate_series(rng, n_nodes).T) for _ in range(n_samples)])
    return to_fisher_z(matrices[:, *np.triu_indices(n_nodes, 1)])


def create_tangent_feature(fisher_z, n_nodes, plan, directory):
    """Store edges as a tangent feature, with an atlas of three networks and that of the nodes."""
    space = ConnectomeSpace(name_columns(n_nodes))
    atlases = [
        Atlas(
            label,
            dict(enumerate(space.names[:count], 1)),
            1 + np.arange(n_nodes) % count,
            space,
            "",
            "",
        )
        for label, count in (("networks", 3), ("nodes", n_nodes))
    ]
    edges = np.arange(space.size)
    feature = create_empty_feature("fc", len(fisher_z), edges, atlases, plan, directory)
    feature.stores[0].write_rows(0, fisher_z)
    return replace(feature, is_connectome=True, is_tangent=True)


def collect_null_p_values(seed, n_classes):
    """Analyze a study without signal in tangent space, and return its p-values."""
    rng = np.random.default_rng(seed)
    rows = np.arange(24)
    target = 1.0 * (rows % 2) if n_classes else rng.normal(size=len(rows))
    settings = Settings(machine="ridge", cv="kfold:3", n_permutations=39, seed=seed)
    design = Design(target, n_classes, rows, rows, 0 * rows)
    plan = make_plan(design, ("a", "b")[:n_classes], {}, settings)
    with tempfile.TemporaryDirectory() as directory:
        feature = create_tangent_feature(simulate_fisher_z(rng, 24, 9), 9, plan, Path(directory))
        (model,) = run_analyses(plan, [feature], Executor(), [ConnectomeWeights])
    (nw,) = model.get_analysis(ConnectomeWeights).networks["fc"]["networks"].split_by_atlas()
    p = compute_z_p_values(compute_z_scores(nw))
    return {
        "score": model.primary_score.p,
        "one pair of networks": p["p_z"][0],
        "any pair of networks": np.nanmin(p["p_z_fwe"]),
    }


def print_false_positive_rates(n_trials):
    """Print how often each p-value is at most 0.05 in studies without signal."""
    start_table("target", *collect_null_p_values(0, 0))
    for title, n_classes in (("number", 0), ("classes", 2)):
        trials = pd.DataFrame(collect_null_p_values(seed, n_classes) for seed in range(n_trials))
        print_row(title, *(f"{rate:.1%}" for rate in (trials <= 0.05).mean()))


def embed_with_ours(fisher_z, splits, n_cores):
    """Embed every fold, including the time to fill the store; return the last fold's rows."""
    with tempfile.TemporaryDirectory() as directory:
        columns = np.arange(fisher_z.shape[1])
        source = FeatureStore.create(Path(directory) / "store", len(fisher_z), columns)
        source.write_rows(0, fisher_z)
        for train, test in splits:
            store = embed_fold(source, np.concatenate([train, test]), len(train), Executor(n_cores))
        return store.read_rows(np.arange(len(fisher_z)))


def embed_with_nilearn(matrices, splits):
    """Embed every fold; return the upper triangles of the last fold's matrices."""
    from nilearn.connectome import ConnectivityMeasure

    for train, test in splits:
        peer = ConnectivityMeasure(PrecomputedCovariance(), kind="tangent")
        parts = peer.fit_transform(list(matrices[train])), peer.transform(list(matrices[test]))
    return np.concatenate(parts)[:, *np.triu_indices(matrices.shape[1], 1)]


def compare_speed(data, n_subjects):
    """Time the tangent embedding of ABIDE in 10 folds, on one core and on all."""
    maps = [open_map(path)[1]() for path in sorted(data.glob("abide/**/*_relmat.tsv"))[:n_subjects]]
    fisher_z = np.vstack([values for values, _ in maps])
    matrices = np.array([maps[0][1].to_matrix(np.tanh(row, dtype=float), 1) for row in fisher_z])
    codes = np.arange(len(maps)) % 10
    splits = [(np.flatnonzero(codes != k), np.flatnonzero(codes == k)) for k in range(10)]
    embed_with_nilearn(matrices, [(splits[0][1], splits[1][1])])  # imports
    start_comparison()
    with Executor.limit_blas_threads():
        peer = measure(embed_with_nilearn, matrices, splits)
    for n_cores in sorted({1, cpu_count()}):
        ours = measure(embed_with_ours, fisher_z, splits, n_cores)
        centered = [(rows - rows.mean(axis=0)).ravel() for rows in (ours.result, peer.result)]
        title = f"tangent, {len(maps)} subjects, 10 folds, ours on {n_cores} cores"
        print_comparison(title, ours, peer.seconds, f"r = {np.corrcoef(centered)[0, 1]:.5f}")


def compare_scores(data, n_seeds):
    """Print each measure's scores on ABIDE in 10 folds, averaged over seeds of the folds."""
    logging.disable(logging.WARNING)
    start_table("--connectivity", "diagnosis, AUC within sites", "age, r within sites", "age, MAE")
    options = {"cv": "kfold:10", "n_permutations": 0, "localize": ["none"], "no_report": True}
    with tempfile.TemporaryDirectory() as directory:

        def score(kind, target):
            tables = [
                analyse(
                    data / "abide",
                    directory,
                    connectivity=kind,
                    target=target,
                    seed=seed,
                    **options,
                ).metrics()
                for seed in range(n_seeds)
            ]
            return pd.concat(tables).groupby("metric")["value"].mean()

        for kind in KINDS:
            diagnosis, age = score(kind, "diagnosis"), score(kind, "age")
            values = diagnosis["auc_within_sites"], age["r_within_sites"], age["mae"]
            print_row(kind, *(f"{value:.3f}" for value in values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory with abide/")
    parser.add_argument("--subjects", type=int, help="time only this many")
    parser.add_argument("--scores", type=int, default=0, help="score with this many seeds instead")
    parser.add_argument("--null-trials", type=int, default=0, help="measure false-positive rates")
    arguments = parser.parse_args()
    if arguments.null_trials:
        print_false_positive_rates(arguments.null_trials)
    if arguments.scores:
        compare_scores(arguments.data, arguments.scores)
    elif arguments.data:
        compare_speed(arguments.data, arguments.subjects)
