"""Schemas of the stored formats: the saved model, the site summary and provenance.json.

Every field name here is a key in a released file format, so renaming one changes the format.
A new key needs a default, with which older files are read. Any other change needs a function in
the format's `migrations`, which increments its version. Unknown keys are ignored.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from bids_wrapi.derivatives.stored import StoredFormat

Vector = list[float]
Matrix = list[list[float]]
NonNegative = Annotated[float, Meta(ge=0)]
NON_EMPTY = Meta(min_length=1)

# The keys of a saved model's `settings`.
MODEL_OPTION_NAMES = (
    *("feature", "target", "classes", "select", "repeats", "family", "site"),
    *("confounds", "harmonize", "machine", "smoothing", "morphometry", "nonlinear_only"),
    *("glm", "contrast", "stats_model", "hrf", "drift", "high_pass"),
    *("denoise", "censor_fd", "max_censored", "connectivity"),
)


class FeatureRecord(Struct):
    """One feature of a saved model. `layout` is opaque: see `Space.to_record`.

    The .npz file has its arrays as `<feature>_<key>`: `mask` and `coverage` (packed bits, one for
    each element of the space), `weights` (n_outputs, n_columns), `mean` (n_columns,), and those
    of its fold transformers, whose last axis is n_columns, and of any `Embedding`.
    """

    entities: dict[str, list[str]]
    layout: dict[str, Any]
    mask_rule: str
    zero_is_gap: bool
    n_components: Annotated[int, Meta(ge=1)]
    spread: float


class ConfoundRecord(Struct, kw_only=True, omit_defaults=True):
    """A confound's basis: spline `knots` or `categories`, and the training mean of each column."""

    name: str
    knots: Vector = []
    categories: list[str] = []
    means: Vector


class GapLineRecord(Struct):
    """The regression of the held-out prediction gaps on the target."""

    intercept: float
    slope: float
    site_offsets: dict[str, float]


class PreprocessingRecord(Struct):
    """The built-in preprocessing of a model's raw scans.

    A release whose segmentation or registration gives other features needs a new `version`, and
    must keep reproducing this one. `regularization` has the fields of `Regularization`.
    """

    version: Literal[1]
    regularization: Annotated[list[Annotated[float, Meta(gt=0)]], Meta(min_length=4, max_length=4)]
    is_skull_stripped: bool | None = None


class TrainingRecord(Struct):
    """Fingerprints of the training data. All but `dataset` have one entry per sample."""

    dataset: list[str]
    subjects: list[str]
    families: list[str]
    maps: list[list[str]]


class ErrorScaleRecord(Struct):
    """The fields of `ErrorScale`."""

    pooled: NonNegative
    by_site: dict[str, NonNegative]
    new_site: NonNegative | None


class ProbabilityRecord(Struct):
    """The fields of `ProbabilityModel`."""

    slope: NonNegative
    intercepts: Vector


class UncertaintyRecord(Struct, omit_defaults=True):
    """The fields of `Uncertainty`. A `held_out` entry is a prediction and its baseline."""

    output_sd: NonNegative | None = None
    prediction_sd: ErrorScaleRecord | None = None
    gap_sd: ErrorScaleRecord | None = None
    held_out: dict[str, tuple[float, float]] = {}
    probability: ProbabilityRecord | None = None
    new_site_probability: ProbabilityRecord | None = None


class ModelRecord(Struct, kw_only=True):
    """desc-all_model.json. `Predictor` and `SavedModel` define the values and their shapes.

    For morphometry, the .npz file also has the array `template`, shape (2, n_elements).
    """

    settings: dict[str, Any]
    classes: dict[str, list[str]]
    features: Annotated[dict[str, FeatureRecord], NON_EMPTY]
    intercept: Annotated[Vector, NON_EMPTY]
    mean_output: Vector
    in_maps: Matrix
    in_target: Matrix
    mean_target: float
    threshold: Vector | None
    confounds: list[ConfoundRecord]
    site: ConfoundRecord | None
    training_sites: list[str] = []
    new_site_gain: float = 1.0
    class_means: Matrix | None = None
    gap_line: GapLineRecord | None
    uncertainty: UncertaintyRecord | None = None
    training: TrainingRecord
    has_registrations_template: bool
    preprocessing: PreprocessingRecord | None = None
    arrays_sha256: str


class ScoreRecord(Struct):
    """A cross-validated score. None stands for NaN."""

    value: float | None
    chance: float | None
    p: float | None


class AtlasRecord(Struct):
    """An atlas's fingerprint, and its region names by label."""

    fingerprint: str
    regions: dict[int, str]


class RegionScoresRecord(Struct):
    """Normalized weights `nw`, shape (n_fits, n_regions + 1). None stands for NaN."""

    feature: str
    atlas: str
    n_features: list[int]
    nw: Annotated[list[list[Annotated[float, Meta(ge=0)] | None]], NON_EMPTY]


class SummaryRecord(Struct):
    """desc-<model>_summary.json. `SharedSummary` defines the values."""

    model: str
    labels: Annotated[list[str], NON_EMPTY]
    n_subjects: int
    scores: Annotated[dict[str, ScoreRecord], NON_EMPTY]
    analysis_fingerprint: str
    cohort_fingerprint: str
    permutations_fingerprint: str
    settings_fingerprint: str
    settings: dict[str, Any]
    atlases: dict[str, AtlasRecord]
    regions: Annotated[list[RegionScoresRecord], NON_EMPTY]


class ExclusionRecord(Struct):
    """An excluded subject."""

    participant_id: str
    reason: str


class InputRecord(Struct, omit_defaults=True):
    """An input file. `volume` is the map's index in a 4D file."""

    path: str
    sha256: str
    volume: str | None = None


class ProvenanceRecord(Struct):
    """The common keys of provenance.json, which is versioned by `versions["bids_wrapi"]`."""

    versions: dict[str, str]
    seed: int
    bids_dir: str
    excluded: list[ExclusionRecord]
    inputs: list[InputRecord]


def migrate_model_to_version_2(content: dict[str, Any]) -> dict[str, Any]:
    """Convert a model of version 1, which has no `uncertainty`, and may lack `training_sites`.

    Parameters
    ----------
    content
        The decoded JSON. Without `training_sites`, only its gap line names the sites.
    """
    site_offsets = (content["gap_line"] or {}).get("site_offsets", {})
    sites = content.get("training_sites") or list(site_offsets)
    return content | {"training_sites": sites, "uncertainty": None}


MODEL_FORMAT = StoredFormat(
    name="bids_wrapi model",
    schema=ModelRecord,
    migrations=(migrate_model_to_version_2,),
    hint="Give --apply the directory of a fitted analysis, OUTPUT_DIR/group/<name>, with both its "
    "desc-all_model files.",
)
SUMMARY_FORMAT = StoredFormat(
    name="bids_wrapi summary",
    schema=SummaryRecord,
    migrations=(),
    hint="Give the desc-<model>_summary.json that a site's analysis wrote.",
)
