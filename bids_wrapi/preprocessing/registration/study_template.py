"""A template of a cohort's mean shape, by alternating registration and averaging."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats
from bids_wrapi.preprocessing.registration.geodesic import ShootingTemplate
from bids_wrapi.preprocessing.registration.shooting import ShootingSolver, Stage, SubjectTissues
from bids_wrapi.spaces.deformation import compute_jacobian
from bids_wrapi.spaces.volume import FWHM_PER_SIGMA

# Each round makes two updates of every velocity. A stage's last iteration makes none.
ROUNDS = (Stage(16, 3, 2), Stage(4, 3, 3), Stage(1, 3, 4), Stage(1, 3, 4), Stage(1, 3, 4))
SMOOTHING_SIGMA_MM = 1.0
# Lower probabilities are set to 0, which keeps the template's support compact.
MIN_PROBABILITY = 0.002

SubjectLoader = Callable[[], SubjectTissues]
TaskMapper = Callable[[Callable[[Any], Any], Sequence[Any], str], Iterator[Any]]


class TemplateState(NamedTuple):
    """The state between two rounds.

    Attributes
    ----------
    tissues : shape (2, grid.size)
    velocities
        One for each subject; None before the first round.
    """

    tissues: Floats
    velocities: Sequence[Floats | None]


def update_template(
    template: ShootingTemplate,
    velocities: Sequence[Floats | None],
    subjects: Sequence[SubjectLoader],
    stage: Stage,
    map_tasks: TaskMapper,
    label: str = "",
) -> TemplateState:
    """Run one round: register all subjects, center their velocities, and average their tissues.

    With a mean velocity of 0 the template has the subjects' mean shape, and does not drift.

    Parameters
    ----------
    velocities
        Each subject's starting point.
    subjects
        Each returns a subject's affinely aligned tissues.
    map_tasks
        `map_tasks(function, tasks, label)` yields the results in order.
    label
        The progress label.
    """
    register = partial(_register_subject, ShootingSolver(template), stage)
    tasks = list(zip(subjects, velocities, strict=True))
    fitted = list(map_tasks(register, tasks, f"{label}: registering"))
    mean_velocity = sum(fitted) / np.float32(len(fitted))
    centered = [velocity - mean_velocity for velocity in fitted]

    sums = np.zeros((3, template.grid.size))
    tasks = list(zip(subjects, centered, strict=True))
    for modulated in map_tasks(partial(_warp_subject, template), tasks, f"{label}: averaging"):
        sums += modulated
    mean = (sums[:2] / np.maximum(sums[2], 1e-6)).astype(np.float32)  # sum(J f) / sum(J)
    tissues = template.grid.smooth_map(mean, SMOOTHING_SIGMA_MM * FWHM_PER_SIGMA)
    tissues[tissues < MIN_PROBABILITY] = 0
    return TemplateState(tissues, centered)


def _register_subject(
    solver: ShootingSolver, stage: Stage, task: tuple[SubjectLoader, Floats | None]
) -> Floats:
    load_subject, velocity = task
    return solver.register(load_subject(), [stage], velocity).deformation.velocity


def _warp_subject(template: ShootingTemplate, task: tuple[SubjectLoader, Floats]) -> Floats:
    """Return J f(phi) for both tissues, and J, shape (3, grid.size)."""
    load_subject, velocity = task
    points = template.compute_points(template.shoot_velocity(velocity).displacement)
    jacobian = compute_jacobian(points, template.grid).clip(0)
    return np.vstack([jacobian * load_subject().sample(points), jacobian])
