"""The fits of a cross-decoding: both models, each one's test on the other's classes, and pass 2."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bids_wrapi.analyses.agreement import Agreement, JointStatistics, compare_models
from bids_wrapi.analyses.comparison import SlopeDifferences
from bids_wrapi.analyses.cross_decoding.planning import CrossPlan
from bids_wrapi.analyses.model import Model, Study
from bids_wrapi.analyses.performance import Performance
from bids_wrapi.analyses.pipeline import build_study, compute_model, list_reducers
from bids_wrapi.analyses.plan import ModelPlan
from bids_wrapi.analyses.predictions import Predictions
from bids_wrapi.analyses.regions import Regions
from bids_wrapi.analyses.weights import Weights
from bids_wrapi.features.feature import Feature
from bids_wrapi.features.passes import run_reducers
from bids_wrapi.model_selection.cross_decoding import (
    CrossScore,
    DirectionScore,
    make_cross_folds,
    score_cross_decoding,
)
from bids_wrapi.model_selection.permutations import draw_sign_flips
from bids_wrapi.model_selection.random_streams import RandomStream
from bids_wrapi.runtime.executor import Executor

MODEL_ANALYSES = (Performance, Weights, Regions)


class Direction(NamedTuple):
    """The test of one model on the other model's samples.

    Attributes
    ----------
    train, test
    predicted
        Of the test samples, in their own classes' names.
    scores
        By metric, with the primary one first.
    unconverged_count
        The number of fits that did not converge.
    """

    train: ModelPlan
    test: ModelPlan
    predicted: Predictions
    scores: dict[str, CrossScore]
    unconverged_count: int

    @property
    def primary_score(self) -> DirectionScore:
        """The first of `scores`, with the titles of both sets of classes."""
        return DirectionScore(self.train.title, self.test.title, *next(iter(self.scores.items())))


class CrossFit(NamedTuple):
    """The results of a cross-decoding.

    Attributes
    ----------
    models
        Of --classes and of --test-classes.
    directions
        The test of each of `models` on the other's samples.
    agreements
        The comparison of the models' regions, for each feature and atlas that labels any.
    """

    models: list[Model]
    directions: list[Direction]
    agreements: list[Agreement]


def fit_cross_decoding(
    cross: CrossPlan, features: Sequence[Feature], executor: Executor
) -> CrossFit:
    """Fit both models, test each on the other's classes, and compare their regions.

    Parameters
    ----------
    features
        Their stores hold `cross.samples`.
    """
    plan = cross.plan
    with executor.limit_blas_threads():
        study = build_study(plan, features, frozenset(), executor, "Building the kernels")
        models = []
        for model_plan, classes in zip(plan.models, cross.class_names, strict=True):
            named = study._replace(plan=replace(plan, classes=classes))
            models.append(compute_model(named, model_plan, MODEL_ANALYSES))
        directions = [
            predict_other_classes(study, plan.models[0], plan.models[1], cross.class_names[1]),
            predict_other_classes(study, plan.models[1], plan.models[0], cross.class_names[0]),
        ]
        differences = {feature.name: _run_pass_two(study, models, feature) for feature in features}
        for model in models:
            for record in model.analyses:
                record.finalize(model, features)
    summaries = [model.summary for model in models]
    agreements = []
    for feature in features:
        statistics = differences[feature.name].split_by_atlas()
        for atlas, (regions, pairs) in zip(feature.atlases, statistics, strict=True):
            if regions.size:
                joint = JointStatistics(regions, pairs, mixed=[np.empty(0)])
                agreements.append(compare_models(summaries, feature.name, atlas, joint))
    return CrossFit(models, directions, agreements)


def predict_other_classes(
    study: Study, train: ModelPlan, test: ModelPlan, classes: tuple[str, ...]
) -> Direction:
    """Predict the samples of `test` with the folds of `train`, for every permutation.

    Parameters
    ----------
    classes
        The class names of `test`.
    """
    design = study.plan.design
    targets = np.empty((len(train.targets), len(design.target)))
    targets[:, train.rows] = train.targets
    targets[:, test.rows] = test.targets
    folds = make_cross_folds(design, train.rows, train.folds, test.rows, train.cv == "site")
    key = "cross_decode", train.label
    label = f"Testing the model of {train.title} on {test.title}"
    held_out = study.pipeline.cross_validate(targets, folds, study.executor, key, label)
    held_out = held_out.take(test.rows)
    scores = score_cross_decoding(
        design.take(test.rows), test.targets, held_out, classes, len(folds)
    )
    predicted = Predictions(held_out.predictions[0].copy(), decisions=held_out.outputs[0].copy())
    return Direction(train, test, predicted, scores, int(np.sum(~held_out.converged)))


def _run_pass_two(study: Study, models: list[Model], feature: Feature) -> SlopeDifferences:
    """Run the models' reducers on a feature, and return the reducer of their differences."""
    plan = study.plan
    rng = RandomStream.SIGN_FLIPS.make_generator(plan.seed)
    flips = draw_sign_flips(plan.design.groups, plan.n_permutations, rng)
    columns = study.pipeline.columns
    site_scales = columns.fit_site_scales(feature) if columns else None
    row_sets = [model.plan.rows for model in models]
    differences = SlopeDifferences(row_sets, plan.design, flips, feature, site_scales)
    reducers = [reducer for model in models for reducer in list_reducers(study, model, feature)]
    key = "reduce", feature.name
    label = f"Comparing the two models' regions of {feature.name}"
    run_reducers(feature.stores, [*reducers, differences], study.executor, key, label)
    return differences
