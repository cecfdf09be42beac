"""The estimators, one module each, and their registry.

To add one, subclass `base.KernelEstimator` in a new module and list it in `ESTIMATORS`.
"""

from bids_wrapi.errors import UsageError, format_list
from bids_wrapi.estimators import gp, lda, mkl, ridge, rvm, svm
from bids_wrapi.estimators.base import KernelEstimator, Task

ESTIMATORS: dict[str, type[KernelEstimator]] = {
    estimator.name: estimator
    for estimator in (
        svm.SupportVectorMachine,
        rvm.RelevanceVectorMachine,
        gp.GaussianProcess,
        ridge.Ridge,
        lda.LinearDiscriminant,
        mkl.MultipleKernelLearning,
    )
}


def select_estimator(name: str | None, task: Task, target: str | None) -> type[KernelEstimator]:
    """Return the estimator class that --machine names, or the default for `task`.

    Parameters
    ----------
    name
        None selects the default for `task`.
    task
    target
        The target's name, for the error message.

    Raises
    ------
    UsageError
        If no estimator of that name supports `task`.
    """
    choices = {key: estimator for key, estimator in ESTIMATORS.items() if task in estimator.tasks}
    if name is None:
        return next(estimator for estimator in choices.values() if estimator.default_for is task)
    if name in choices:
        return choices[name]
    problem = "is not an estimator"
    if name in ESTIMATORS:
        problem = f"cannot predict {task.value}, the type of --target {target}"
    raise UsageError(f"--machine {name} {problem}.\nChoose from {format_list(choices)}.")
