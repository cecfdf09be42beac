"""The samples, folds and permutations of a cross-decoding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from bids_wrapi.analyses.plan import Plan, make_plan
from bids_wrapi.array_types import Ints
from bids_wrapi.config import Settings
from bids_wrapi.dataset.cohort import Cohort
from bids_wrapi.dataset.levels import get_level_key
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.dataset.target import read_target
from bids_wrapi.errors import DataError, UsageError, UserError, format_list
from bids_wrapi.model_selection.cross_decoding import assign_class_sets
from bids_wrapi.model_selection.from_samples import build_design
from bids_wrapi.model_selection.random_streams import RandomStream

# The labels of the models of --classes and of --test-classes.
MODEL_LABELS = ("classes", "testclasses")


class CrossPlan(NamedTuple):
    """The specification of a cross-decoding.

    Attributes
    ----------
    samples
        Those of --classes, followed by those of --test-classes. Their target is the class's
        position in its option. A sample of a class that both options name may appear twice.
    plan
        Its `models` are the two options' models, whose targets are permuted in step.
    class_names
        For each model.
    """

    samples: Samples
    plan: Plan
    class_names: list[tuple[str, ...]]


def validate_class_count(test_classes: tuple[str, ...], class_count: int) -> None:
    """Raise UsageError unless --test-classes has one entry for each of the model's classes.

    Parameters
    ----------
    class_count
        0 for a regression, or where --classes is not given.
    """
    if not class_count:
        raise UsageError(
            "--test-classes needs a classifier with named classes.\n"
            "Give --classes, as in --classes heat warmth --test-classes rejecter friend."
        )
    if len(test_classes) != class_count:
        raise UsageError(
            f"--test-classes has {len(test_classes)} classes ({format_list(test_classes)}), but "
            f"the model has {class_count}.\nGive one for each, in the order of --classes; "
            "A,B pools two values."
        )


def read_test_target(
    cohort: Cohort, name: str, _: tuple[str, ...]
) -> tuple[pd.Series, tuple[str, ...]]:
    """Parse the target as --test-classes define it; a `TargetReader`.

    Parameters
    ----------
    cohort
        Rows in none of the classes are excluded from it in place.
    name
        The target's normalized name.
    """
    try:
        return read_target(cohort, name, cohort.settings.test_classes)
    except UserError as error:
        raise type(error)(_rename_option(str(error))) from error
    finally:
        cohort.excluded[:] = [e._replace(reason=_rename_option(e.reason)) for e in cohort.excluded]


class ClassSetReader:
    """A `TargetReader` of the distinct classes of --classes and --test-classes together.

    Attributes
    ----------
    class_sets
        For each of the two options, the indices of its classes. Set by a call.
    """

    class_sets: list[list[int]]

    def __call__(
        self, cohort: Cohort, name: str, classes: tuple[str, ...]
    ) -> tuple[pd.Series, tuple[str, ...]]:
        """Return each row's class index and the class names; exclude other rows from `cohort`."""
        test_classes = cohort.settings.test_classes
        read_test_target(replace(cohort, excluded=[]), name, classes)  # validates them
        texts = {_get_class_key(name, text): text for text in (*classes, *test_classes)}
        self.class_sets = [
            [list(texts).index(_get_class_key(name, text)) for text in option]
            for option in (classes, test_classes)
        ]
        if len(texts) == len(classes):
            raise UsageError(
                f"--test-classes has the same classes as --classes ({format_list(classes)}).\n"
                "Drop it: cross-validation tests the model on those."
            )
        try:
            return read_target(cohort, name, tuple(texts.values()))
        except UsageError as error:
            raise UsageError(
                f"--classes ({format_list(classes)}) and --test-classes "
                f"({format_list(test_classes)}) pool a value of {name} in different ways.\n"
                "Give both the same class, or classes with no value in common."
            ) from error


def plan_cross_decoding(
    samples: Samples, class_sets: list[list[int]], settings: Settings
) -> CrossPlan:
    """Divide the samples between the two sets of classes, and plan a model of each.

    Parameters
    ----------
    samples, class_sets
        From `ClassSetReader`.
    settings
        With the site and family resolved.

    Raises
    ------
    DataError
        If either model cannot be fitted.
    """
    rng = RandomStream.HALF_SAMPLES.make_generator(settings.seed)
    row_sets = assign_class_sets(build_design(samples, settings), class_sets, rng)
    class_names = [tuple(samples.classes[code] for code in codes) for codes in class_sets]
    titles = [" against ".join(names) for names in class_names]
    positions = [
        np.argmax(samples.target[rows, None] == codes, axis=1)
        for rows, codes in zip(row_sets, class_sets, strict=True)
    ]
    stacked = replace(
        _take_samples(samples, np.concatenate(row_sets)),
        target=np.concatenate(positions).astype(float),
        classes=tuple(
            " or ".join(dict.fromkeys(names)) for names in zip(*class_names, strict=True)
        ),
    )
    subgroups = np.split(np.arange(len(stacked.target)), [len(row_sets[0])])
    plan = make_plan(
        build_design(stacked, settings),
        stacked.classes,
        dict(zip(titles, subgroups, strict=True)),
        settings,
    )
    for title, reason in plan.unfitted.items():
        raise DataError(
            f"--test-classes needs a model of {title}, which cannot be fitted: {reason}.\n"
            "Add subjects. A class in both options is divided between them, unless it is a "
            "condition within subjects."
        )
    models = [
        replace(model, label=label)
        for model, label in zip(plan.models[1:], MODEL_LABELS, strict=True)
    ]
    notes = _describe_divided_classes(samples, class_sets, row_sets)
    return CrossPlan(stacked, replace(plan, models=models, notes=notes), class_names)


def _rename_option(message: str) -> str:
    return message.replace("--classes", "--test-classes")


def _get_class_key(name: str, text: str) -> frozenset[str]:
    """Return one key for all spellings of a class, whose values `text` joins with commas."""
    return frozenset(get_level_key(name, value.strip()) for value in text.split(","))


def _take_samples(samples: Samples, rows: Ints) -> Samples:
    """Select the samples at `rows`, which may repeat."""

    def take_columns(columns: dict[str, pd.Series]) -> dict[str, pd.Series]:
        return {name: values.iloc[rows].reset_index(drop=True) for name, values in columns.items()}

    return replace(
        samples,
        table=samples.table.iloc[rows].reset_index(drop=True),
        target=samples.target[rows],
        maps={name: [maps[row] for row in rows] for name, maps in samples.maps.items()},
        groups=samples.groups[rows],
        confounds=take_columns(samples.confounds),
        demographics=take_columns(samples.demographics),
        is_reference=None if samples.is_reference is None else samples.is_reference[rows],
    )


def _describe_divided_classes(
    samples: Samples, class_sets: list[list[int]], row_sets: list[Ints]
) -> list[str]:
    """Return a note on each class of both sets whose samples are not all in both."""
    notes = []
    for code in sorted(set(class_sets[0]) & set(class_sets[1])):
        train_count, test_count = (np.sum(samples.target[rows] == code) for rows in row_sets)
        total = np.sum(samples.target == code)
        if min(train_count, test_count) < total:
            notes.append(
                f"For cross-decoding, {train_count} of the {total} samples of "
                f"{samples.classes[code]} go with --classes and {test_count} with --test-classes, "
                "because shared samples would make the two models agree by their noise."
            )
    return notes
