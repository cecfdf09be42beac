"""Whether the primary score's interval covers what the final model scores on new subjects."""

import numpy as np
from sklearn.metrics import r2_score, roc_auc_score

from bids_wrapi.estimators import ESTIMATORS
from bids_wrapi.estimators.base import Task
from bids_wrapi.model_selection.cross_validation import KernelPipeline
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.scoring import compute_primary_interval, compute_scores
from bids_wrapi.model_selection.splitters import make_folds
from bids_wrapi.runtime.executor import Executor

N_NEW, SPECTRUM = 2000, np.arange(1, 201) ** -0.4
DESIGNS = {
    f"{metric}, {n} subjects, {cv}": (n_classes, n, cv)
    for metric, n_classes in (("AUC", 2), ("R²", 0))
    for n, cv in ((30, "loso"), (100, "kfold:5"))
}
EFFECTS = {"no signal": 0.0, "weak": 0.7, "strong": 2.0}


def check_interval_coverage(scenario, seed):
    """Return, for each effect, whether the interval covers the score on new subjects."""
    n_classes, n, cv = scenario
    rng = np.random.default_rng([seed, 1])
    rows = np.arange(n)
    trait, pattern = rng.normal(size=n + N_NEW), rng.normal(size=len(SPECTRUM)) / 14
    noise = rng.normal(size=(len(trait), len(SPECTRUM))) * SPECTRUM
    target = 1.0 * (trait < 0) if n_classes else trait
    design = Design(target[:n], n_classes, rows, rows, 0 * rows)
    estimator = ESTIMATORS["svm" if n_classes else "gp"](Task.from_class_count(n_classes))
    folds = make_folds(design, cv, rng)
    is_covered = {}
    for name, effect in EFFECTS.items():
        maps = noise + effect * np.outer(trait, pattern)
        maps -= maps[:n].mean(axis=0)
        pipeline = KernelPipeline(estimator, (maps[:n] @ maps[:n].T)[None], design)
        held_out = pipeline.cross_validate(target[None, :n], folds, Executor())
        primary = next(
            iter(compute_scores(target[None, :n], held_out, ("a", "b")[:n_classes]).values())
        )
        low, high = compute_primary_interval(design, held_out, primary.value)
        full = pipeline.fit_rows(target[None, :n], rows)
        outputs = maps[n:] @ (full.dual[0, 0, 0] @ maps[:n]) + full.bias[0, 0]
        new = (
            roc_auc_score(target[n:] == 0, outputs) if n_classes else r2_score(target[n:], outputs)
        )
        is_covered[name] = low <= new <= high
    return is_covered
