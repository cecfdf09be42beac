"""Simulations of what Gaussian processes promise, shared with the tests."""

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter

from bids_wrapi.analyses import model
from bids_wrapi.analyses.evidence import evaluate_evidence_grid
from bids_wrapi.analyses.plan import make_plan
from bids_wrapi.config import Settings
from bids_wrapi.estimators.base import Task
from bids_wrapi.estimators.gp import GaussianProcess
from bids_wrapi.features.feature import Feature, KernelSource
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.simulation.anatomy import load_anatomy
from bids_wrapi.simulation.study import Site, Study, simulate

# Sessions; whether the target is age, a trait that they repeat, or a rating in each; kernels.
INTERVALS = {
    "one map a subject": (1, "age", 1),
    "one map a subject, two kernels": (1, "age", 2),
    "three maps with one target": (3, "trait", 1),
    "three maps, a year apart": (3, "age", 1),
    "three maps, a rating for each": (3, "rating", 1),
}
SIGMAS = (0.0, 1.0, 2.5)


def compute_coverage(setting, seed):
    """Compute the share of 80 subjects' held-out targets inside their 95% intervals."""
    n_sessions, kind, n_kernels = setting
    study = Study((Site("A", 80),), loss=0.03, n_sessions=n_sessions, noise_fwhm_mm=30)
    simulated, rng = simulate(study, load_anatomy(12), seed), np.random.default_rng(seed)
    maps, subjects = (
        simulated.maps - simulated.maps.mean(axis=0, dtype=float),
        pd.factorize(simulated.table["participant_id"])[0],
    )
    target = simulated.table["age"].to_numpy()
    if kind == "trait":
        target = target[::n_sessions][subjects]
    elif kind == "rating":
        signal = maps @ rng.normal(size=maps.shape[1])
        target = signal / signal.std() + rng.normal(size=80)[subjects] + rng.normal(size=len(maps))

    design = Design(target, 0, subjects, subjects, 0 * subjects)
    kernels = np.array([part @ part.T for part in np.array_split(maps, n_kernels, axis=1)])
    held_out = KernelPipeline(GaussianProcess(Task.REGRESSION), kernels, design).cross_validate(
        target[None], make_folds(design, "kfold:10", rng), Executor()
    )
    return {
        "covered": np.mean((held_out.predictions - target) ** 2 <= 1.96**2 * held_out.variances[0])
    }


def select_by_evidence(setting, seed):
    """Return whether the evidence selects the one feature and smoothing that the target follows."""
    planted_sigma, n_classes = setting
    rng = np.random.default_rng(seed)
    features = {
        (name, sigma): gaussian_filter(maps, (0, sigma, sigma), mode="wrap").reshape(150, -1)
        for name, maps in zip("ab", rng.normal(size=(2, 150, 12, 12)), strict=True)
        for sigma in SIGMAS
    }
    signal = features["b", planted_sigma] @ rng.normal(size=144)
    target = signal / signal.std() + 0.3 * rng.normal(size=150)
    rows = np.arange(150)
    design = Design((target > 0) * 1.0 if n_classes else target, n_classes, rows, rows, 0 * rows)
    plan = make_plan(
        design,
        ("low", "high")[:n_classes],
        {},
        Settings(smoothing=SIGMAS, cv="kfold:2", n_permutations=0),
    )

    stubs = [
        Feature(name, 144, tuple(KernelSource(None, sigma) for sigma in SIGMAS), None, ())
        for name in "ab"
    ]
    pipeline = KernelPipeline(None, np.array([x @ x.T for x in features.values()]), plan.design)
    study = model.Study(plan, stubs, pipeline, [], frozenset(), Executor())
    grid = evaluate_evidence_grid(study, plan.models[0])
    best = max(
        (cell for cell in grid if len(cell.features) == 1), key=lambda cell: cell.log_evidence
    )
    return {"right feature": best.features == ("b",), "right smoothing": best.fwhm == planted_sigma}


PLANTED_FWHMS = {
    f"{kind}, sigma {sigma:g}": (sigma, n_classes)
    for kind, n_classes in (("numbers", 0), ("classes", 2))
    for sigma in SIGMAS
}
