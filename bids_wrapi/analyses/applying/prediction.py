"""A predictor's outputs for new samples, whose maps are read one at a time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from bids_wrapi.analyses.applying.uncertainty import predict_probabilities, predict_sd
from bids_wrapi.analyses.predictions import Predictions
from bids_wrapi.array_types import Bools, Floats, Ints
from bids_wrapi.confounds.base import Covariates, compute_site_shifts, transform_block
from bids_wrapi.confounds.basis import build_confound_matrix
from bids_wrapi.derivatives.saved import SavedModel
from bids_wrapi.features.store import Block
from bids_wrapi.model_selection.calibration import ErrorScale
from bids_wrapi.model_selection.decisions import classify_outputs
from bids_wrapi.model_selection.design import Design
from bids_wrapi.model_selection.predictor import FeatureWeights
from bids_wrapi.model_selection.site_effects import estimate_reference_effects
from bids_wrapi.runtime.executor import Executor

# A sample's values inside the mask, from its index among the samples.
RowReader = Callable[[int], Floats]


class NewSamples(NamedTuple):
    """The samples to predict, with their confounds and sites encoded for the saved model.

    Attributes
    ----------
    design
        Its target is NaN where unknown. Reference samples have a target and are at new sites.
    confounds : list of arrays of shape (n_samples,)
        The values of each of the predictor's confounds.
    training_sites : shape (n_samples,)
        Each sample's index among the model's sites, or -1 at a new site.
    """

    design: Design
    confounds: list[Floats]
    training_sites: Ints

    @property
    def has_reference(self) -> Bools:
        """A mask (n_samples,) of the samples whose site has reference samples."""
        design = self.design
        if design.is_reference is None:
            return np.zeros(len(design.sites), bool)
        return np.isin(design.sites, design.sites[design.is_reference])

    @property
    def has_unknown_offset(self) -> Bools:
        """A mask (n_samples,) of the samples at a new site without reference samples."""
        return (self.training_sites < 0) & ~self.has_reference


class TrainingOverlap(NamedTuple):
    """How the samples to predict relate to the model's training samples.

    Attributes
    ----------
    in_training : shape (n_samples,)
        Whether the model was trained on the sample's subject or on a relative.
    held_out : shape (2, n_samples)
        From `find_held_out_predictions`.
    """

    in_training: Bools
    held_out: Floats

    @property
    def is_held_out(self) -> Bools:
        """A mask (n_samples,) of the samples that get their cross-validated prediction."""
        return ~np.isnan(self.held_out[0])

    @property
    def is_biased(self) -> Bools:
        """A mask (n_samples,) of the samples whose prediction is optimistically biased."""
        return self.in_training & ~self.is_held_out


class DistributionShift(NamedTuple):
    """How much one feature's new maps differ from the training maps.

    Attributes
    ----------
    distances : shape (n_samples,)
        From the mean map, after harmonization; a training map's is about 1.
    correlations : shape (n_samples,)
        Of the site's mean reference map with the training mean map. NaN without a reference, and
        where the training mean map has too little structure to be recognized.
    """

    distances: Floats
    correlations: Floats


class ModelOutputs(NamedTuple):
    """The result of applying a saved model.

    Attributes
    ----------
    predictions
    corrected_gaps : shape (n_samples,), or None for classification
        The prediction minus its expected value at the sample's target; NaN without a target.
    site_sd : shape (n_samples,), or None if the model does not harmonize
        The SD of the offset that a new site's outputs share, if it has no reference; otherwise 0.
    shifts
        By feature name.
    gap_z : shape (n_samples,), or None if the model has no SD of its gaps
        The normative z score of the corrected gap; NaN where that is biased.
    """

    predictions: Predictions
    corrected_gaps: Floats | None
    site_sd: Floats | None
    shifts: dict[str, DistributionShift]
    gap_z: Floats | None = None


def predict_samples(
    saved: SavedModel,
    readers: Mapping[str, RowReader],
    samples: NewSamples,
    overlap: TrainingOverlap,
    executor: Executor,
) -> ModelOutputs:
    """Predict new samples with a saved model, and measure their maps' distribution shift.

    A new site gets the training sites' average effect, or that of its reference samples.
    A regression's training samples get their cross-validated predictions.

    Parameters
    ----------
    readers
        By feature name. They are called from several threads.
    """
    predictor = saved.predictor
    design = samples.design
    is_new = samples.training_sites < 0
    covariates = build_confound_matrix(predictor.confounds, samples.confounds, len(is_new))
    columns = covariates
    site_sd = None
    if predictor.site is not None:
        # The columns of an unknown category are 0, which is the average site.
        points = np.append(predictor.site.points, -1)[samples.training_sites]
        columns = np.hstack([covariates, predictor.site.build_columns(points)])
        site_sd = predictor.estimate_new_site_sd().max() * samples.has_unknown_offset

    outputs = predictor.intercept - columns @ predictor.in_maps
    shifts = {}
    compared = samples
    if not saved.training.subjects:
        # A pooled model's spread is about regional means, and not about a site's reference map.
        compared = samples._replace(design=replace(design, is_reference=None))
    for name, feature in predictor.features.items():
        label = f"Predicting from {name}"
        products, shifts[name] = _apply_weights(
            feature, readers[name], compared, covariates, executor, label
        )
        outputs += products

    if predictor.threshold is not None:
        if design.is_reference is not None:
            assert saved.class_means is not None
            indicators = design.target[:, None] == np.arange(design.n_classes)
            expected = np.hstack([indicators, covariates]) @ saved.class_means
            outputs -= _estimate_site_effects(outputs - expected, design)
        classes = classify_outputs(outputs.T[None], predictor.threshold[None])[0]
        probabilities = predict_probabilities(saved, outputs.T, samples.has_unknown_offset)
        if probabilities is not None:
            probabilities[:, overlap.is_biased] = np.nan
        predicted = Predictions(classes, decisions=outputs.T, probabilities=probabilities)
        return ModelOutputs(predicted, None, site_sd, shifts)

    gain = np.where(is_new, predictor.new_site_gain, 1)
    effects = columns @ predictor.in_target[:, 0]
    values = outputs[:, 0] + (gain - 1) * (outputs[:, 0] - predictor.mean_output) + effects
    baselines = effects + predictor.mean_target if predictor.terms else None
    rows = overlap.is_held_out
    values[rows], fold_baselines = overlap.held_out[:, rows]
    gain[rows] = 1
    if baselines is not None:
        baselines[rows] = fold_baselines
    corrected_gaps = values - _compute_expected_predictions(saved, samples, baselines, gain)
    if baselines is None:
        # A fold's mean target falls as its held-out targets rise. New samples share one mean.
        corrected_gaps[rows] -= fold_baselines - predictor.mean_target
    if design.is_reference is not None:
        site_effects = _estimate_site_effects(corrected_gaps[:, None], design)[:, 0]
        values -= site_effects
        corrected_gaps -= site_effects

    def estimate_sd(scale: ErrorScale, errors: Floats) -> Floats:
        unbiased = np.where(overlap.is_biased, np.nan, errors)
        return predict_sd(scale, saved.sites, samples.training_sites, design, unbiased)

    sd = gap_z = None
    if saved.uncertainty and saved.uncertainty.prediction_sd:
        sd = estimate_sd(saved.uncertainty.prediction_sd, values - design.target)
    if saved.uncertainty and saved.uncertainty.gap_sd:
        gap_sd = estimate_sd(saved.uncertainty.gap_sd, corrected_gaps)
        gap_z = corrected_gaps / np.where((gap_sd > 0) & ~overlap.is_biased, gap_sd, np.nan)
    predicted = Predictions(values, baselines=baselines, sd=sd)
    return ModelOutputs(predicted, corrected_gaps, site_sd, shifts, gap_z)


def _compute_expected_predictions(
    saved: SavedModel, samples: NewSamples, baselines: Floats | None, gain: Floats
) -> Floats:
    """Return the training samples' mean held-out prediction at these targets, (n_samples,)."""
    line = saved.gap_line
    target = samples.design.target
    assert line is not None
    # Index -1, a new site, gets the final 0.
    offsets = np.array([*(line.site_offsets.get(name, 0) for name in saved.sites), 0])
    slope = gain * (1 + line.slope) - 1
    centered_target = target if baselines is None else target - baselines
    return target + line.intercept + slope * centered_target + offsets[samples.training_sites]


def _estimate_site_effects(errors: Floats, design: Design) -> Floats:
    """Estimate each sample's site effect from the reference errors; both (n_samples, n_outputs)."""
    assert design.is_reference is not None
    is_reference = design.is_reference[None]
    effects, _ = estimate_reference_effects(
        errors.T[None], is_reference, design.sites, design.groups
    )
    return effects[0].T


def _apply_weights(
    feature: FeatureWeights,
    read_row: RowReader,
    samples: NewSamples,
    covariates: Floats,
    executor: Executor,
    label: str,
) -> tuple[Floats, DistributionShift]:
    """Return `weights @ transformed map`, shape (n_samples, n_outputs), and distribution shift."""
    design = samples.design
    sample_count = len(covariates)
    shift = DistributionShift(np.empty(sample_count), np.full(sample_count, np.nan))
    rms_distance = new_site_rms_distance = feature.spread or np.nan
    site_shifts = compute_site_shifts(feature.transformers)
    if site_shifts is not None:
        new_site_rms_distance = np.sqrt(rms_distance**2 + np.mean(np.sum(site_shifts**2, axis=1)))

    def transform_map(values: Floats, row: int) -> Floats:
        if not feature.transformers:
            return values
        all_columns: Any = slice(None)  # unlike indices, it copies no transformer's state
        block = Block(np.array([values], float), np.zeros(len(values)), all_columns)
        row_covariates = Covariates(covariates[[row]], samples.training_sites[[row]])
        block = transform_block(feature.transformers, block, row_covariates)
        return block.values[0] + block.mean

    # The diagonal scaling that takes weights to the data's units takes maps to the weights'.
    training_mean = feature.to_data_units(feature.mean)
    reference_means = {}
    centered_mean = feature.to_data_units(feature.mean - feature.mean.mean())
    has_structure = np.linalg.norm(centered_mean) > 2 * rms_distance
    for site in np.unique(design.sites[samples.has_reference]):
        rows = np.flatnonzero(design.is_reference & (design.sites == site)).tolist()
        mean = sum(executor.map(read_row, rows), np.zeros(len(feature.mean))) / len(rows)
        reference_means[site] = transform_map(mean, rows[0])
        if has_structure:
            shift.correlations[design.sites == site] = np.corrcoef(feature.mean, mean)[0, 1]

    products = np.empty((sample_count, len(feature.weights)))
    for row, raw_values in enumerate(executor.map(read_row, range(sample_count), label)):
        values = transform_map(raw_values, row)
        products[row] = feature.weights @ values
        center = reference_means.get(design.sites[row], training_mean)
        is_uncorrected = samples.training_sites[row] < 0 and center is training_mean
        scale = new_site_rms_distance if is_uncorrected else rms_distance
        shift.distances[row] = np.linalg.norm(values - center) / scale
    return products, shift
