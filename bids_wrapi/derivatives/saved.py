"""In-memory classes of the saved model and the site summary. See `derivatives.schemas`."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bids_wrapi.array_types import Floats
from bids_wrapi.config import Settings
from bids_wrapi.features.mask import Mask
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.model_selection.calibration import ErrorScale, ProbabilityModel
from bids_wrapi.model_selection.predictor import Predictor
from bids_wrapi.model_selection.summary import Summary


class SampleFingerprints(NamedTuple):
    """Fingerprints that detect overlap between training samples and new samples.

    Attributes
    ----------
    dataset
        Of the dataset's directory and tables. Any one match identifies the dataset.
    subjects
        Of each sample's subject.
    families
        Of each sample's family, or of its subject if it has no family.
    maps
        Of the values of each sample's maps.
    """

    dataset: list[str]
    subjects: list[str]
    families: list[str]
    maps: list[list[str]]


class GapRegression(NamedTuple):
    """The regression of the held-out gaps (prediction - target) on the target.

    Attributes
    ----------
    intercept, slope
        gap = intercept + slope * (target - baseline) + site offset.
    site_offsets
        By site name, for the sites that are large enough.
    """

    intercept: float
    slope: float
    site_offsets: dict[str, float]


class HeldOutSample(NamedTuple):
    """A training sample's cross-validated prediction, and its fold's baseline or mean target."""

    prediction: float
    baseline: float


@dataclass(frozen=True)
class Uncertainty:
    """What a model's held-out predictions say about its errors. Every part may be absent.

    Attributes
    ----------
    output_sd
        Of the predictions or decision values, among samples with one target value.
    prediction_sd, gap_sd
        Of a regression's errors, and of its corrected gaps.
    held_out
        A regression's training samples, by `compute_sample_keys`.
    probability, new_site_probability
        A classifier's calibration at its training sites, and at new sites.
    """

    output_sd: float | None = None
    prediction_sd: ErrorScale | None = None
    gap_sd: ErrorScale | None = None
    held_out: dict[str, HeldOutSample] = field(default_factory=dict)
    probability: ProbabilityModel | None = None
    new_site_probability: ProbabilityModel | None = None


@dataclass(frozen=True)
class SavedModel:
    """The pooled model of an analysis, with what --apply needs to validate new samples.

    Attributes
    ----------
    settings
        The options that define the samples, with the selected FWHM.
    predictor
        The linear prediction rule.
    masks
        By feature name.
    classes
        The target values that each class pools. Empty for regression.
    kinds
        For each feature, the values of the entities that identify its kind of map.
    gap_line
        None for classification.
    training
        Fingerprints of the training samples.
    template
        The tissue template, for morphometry.
    sites
        The names of the training sites.
    class_means
        Shape (n_classes + n_confound_columns, n_outputs). The regression of the held-out outputs on
        the class indicators and the confounds. None for regression.
    uncertainty
        None for a model without held-out predictions, such as one of format version 1.
    """

    settings: Settings
    predictor: Predictor
    masks: dict[str, Mask]
    classes: dict[str, list[str]]
    kinds: dict[str, dict[str, list[str]]]
    gap_line: GapRegression | None
    training: SampleFingerprints
    template: TissueTemplate | None
    sites: list[str]
    class_means: Floats | None
    uncertainty: Uncertainty | None = None


@dataclass(frozen=True)
class AtlasMetadata:
    """An atlas without its label image.

    Attributes
    ----------
    fingerprint
        Identifies the atlas across sites.
    regions
        Region names by label.
    """

    fingerprint: str
    regions: dict[int, str]


@dataclass(frozen=True)
class SharedSummary:
    """A model's summary, with the metadata that decides whether two can be compared.

    Attributes
    ----------
    summary
        The scores and the regional scores.
    labels
        Candidate display labels, in order of preference.
    analysis
        A fingerprint that the models of one run share.
    subjects, permutations
        Fingerprints of the cohort and of its permutations.
    settings
        The options that determined the model, without any path.
    atlases
        By atlas label.
    """

    summary: Summary
    labels: list[str]
    analysis: str
    subjects: str
    permutations: str
    settings: dict[str, Any]
    atlases: dict[str, AtlasMetadata]
