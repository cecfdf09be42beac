"""The options and the cohort of --apply, from the user's options and the saved model's."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bids_wrapi.analyses.cross_decoding.planning import validate_class_count
from bids_wrapi.config import Settings
from bids_wrapi.config.options import DEFAULTS, GLM_OPTIONS, format_flag
from bids_wrapi.dataset.cohort import Cohort, ComputedInputs, build_cohort
from bids_wrapi.dataset.index import normalize_variable_name
from bids_wrapi.dataset.join import PARTICIPANT_ID
from bids_wrapi.derivatives.saved import SavedModel
from bids_wrapi.errors import UsageError, format_list

# The saved model determines these options. The user may repeat them, but not change them.
MODEL_OPTIONS = (
    *("target", "classes", "repeats", "confounds", "harmonize", "machine", "smoothing"),
    *("morphometry", "nonlinear_only", "glm", "connectivity"),
    *(name for name in GLM_OPTIONS if name not in ("stats_model", "max_censored")),
)
# These options only affect fitting.
IGNORED_OPTIONS = (
    *("mask", "cv", "compare", "svm_c", "mkl_kernels", "atlas", "localize", "template"),
    *("standardize", "searchlight_radius", "share"),
)


def validate_analysis_name(analysis_directory: Path, model_path: Path) -> None:
    """Raise UsageError if the results would overwrite the model that is being applied.

    Parameters
    ----------
    analysis_directory
        Where the results will be written.
    model_path
        The value of --apply: a model file or its directory.
    """
    model_path = model_path.resolve()
    if analysis_directory.resolve() in (model_path, model_path.parent):
        raise UsageError(
            f"The results would replace the analysis {model_path}, whose model is being applied.\n"
            "Choose another --name."
        )


def merge_settings(given: Settings, saved: Settings) -> tuple[Settings, list[str]]:
    """Combine the model's options with the user's options that locate maps and variables.

    Parameters
    ----------
    given, saved
        The user's options and the saved model's. A conflict raises UsageError.

    Returns
    -------
    settings
    notes
        On the given options that are ignored.
    """
    overrides = _select_overrides(given, saved)
    for name in _list_changed_options(given, MODEL_OPTIONS):
        if name not in overrides:
            _validate_model_option(name, given, saved)
    features = given.feature or saved.feature
    if len(features) == len(saved.feature) == 1:
        features = (replace(features[0], name=saved.feature[0].name),)
    expected_names = sorted({spec.name for spec in saved.feature})
    if sorted({spec.name for spec in features}) != expected_names:
        expected = format_list(expected_names) or "of --morphometry"
        actual = format_list(spec.name for spec in features)
        raise UsageError(
            f"The saved model needs the features {expected}, not {actual}.\n"
            "Give a --feature for each, by that name."
        )
    overridden = {normalize_variable_name(selection.variable) for selection in given.select}
    inherited = [
        selection
        for selection in saved.select
        if normalize_variable_name(selection.variable) not in overridden and not given.test_classes
    ]
    # Connectivity from BOLD needs the atlas of the model's nodes.
    unused = [name for name in IGNORED_OPTIONS if name != "atlas" or not saved.connectivity]
    settings = replace(
        given,
        feature=features,
        # A copy may replace the file, since `validate_map_kinds` compares the content.
        stats_model=saved.stats_model and (given.stats_model or saved.stats_model),
        max_censored=saved.max_censored if given.max_censored is None else given.max_censored,
        select=(*inherited, *given.select),
        site=None if "site" in given.opted_out else given.site or saved.site,
        family=None if "family" in given.opted_out else given.family or saved.family,
        **{name: getattr(saved, name) for name in MODEL_OPTIONS},
        **{name: getattr(DEFAULTS, name) for name in unused},
    )
    changed = _list_changed_options(given, tuple(unused))
    ignored = format_list(format_flag(name) for name in changed if name not in overrides)
    notes = [f"With --apply, {ignored} has no effect."] if ignored else []
    return replace(settings, **overrides), notes


def build_new_cohort(
    bids_dir: Path, settings: Settings, given: Settings, saved: SavedModel, computed: ComputedInputs
) -> Cohort:
    """Build the cohort to predict, requiring only the variables that the saved model needs.

    The target may be absent from the dataset, unless --test-classes or --compare needs it. So may
    the family and the site, unless the user named them.
    Without a site, all subjects are of one new site.

    Parameters
    ----------
    settings, given
        The result of `merge_settings`, and the user's options.
    computed
        As in `build_cohort`.
    """
    optional = [] if settings.test_classes or settings.compare else [settings.target]
    if not given.family:
        optional.append(settings.family)
    if not given.site:
        optional.append(settings.site)
    known_measures = {
        name: mask.space.get_names()
        for name, mask in saved.masks.items()
        if not mask.space.is_spatial
    }
    optional_names = {normalize_variable_name(name) for name in optional if name}
    cohort = build_cohort(bids_dir, settings, computed, optional_names, known_measures)
    if settings.cv == "run" and cohort.table[PARTICIPANT_ID].nunique() > 1:
        raise UsageError(
            "With --apply, --cv run would count the runs of several subjects as independent.\n"
            "Drop it, or choose one subject with --participant-label."
        )
    return cohort


def _select_overrides(given: Settings, saved: Settings) -> dict[str, Any]:
    """Return the options that --test-classes and --compare take from the user, not the model."""
    overrides: dict[str, Any] = {}
    if given.test_classes:
        # The last two are for the model of the test classes, whose regions are compared.
        overrides = {"target": given.target or saved.target, "atlas": given.atlas, "cv": given.cv}
        if saved.glm:  # the test classes may be of another task, or be other contrasts
            overrides |= {
                "glm": given.glm or saved.glm,
                "contrast": given.contrast or saved.contrast,
            }
    if given.compare:
        known = _normalize_option(saved, "confounds")
        further = [c for c in given.confounds if normalize_variable_name(c.variable) not in known]
        overrides |= {"compare": given.compare, "confounds": (*saved.confounds, *further)}
    return overrides


def resolve_task_options(given: Settings, saved: SavedModel) -> tuple[Settings, list[str]]:
    """Validate --test-classes against the saved model, and drop --compare for a classifier.

    Returns
    -------
    given
        The user's options that suit the model.
    notes
    """
    if given.test_classes and not saved.classes:
        raise UsageError(
            f"--test-classes needs a classifier, but the saved model predicts the number "
            f"{saved.settings.target}.\nDrop the option."
        )
    if given.test_classes:
        validate_class_count(given.test_classes, len(saved.classes))
    if given.compare and saved.classes:
        note = "With --apply, --compare has no effect on a classifier: it compares numeric gaps."
        return replace(given, compare=None), [note]
    return given, []


def _list_changed_options(settings: Settings, names: tuple[str, ...]) -> list[str]:
    """Return the `names` of the options whose values differ from the defaults."""
    return [name for name in names if getattr(settings, name) != getattr(DEFAULTS, name)]


def _validate_model_option(name: str, given: Settings, saved: Settings) -> None:
    """Raise UsageError if the given value of option `name` conflicts with the saved model's."""
    actual = _normalize_option(given, name)
    expected = _normalize_option(saved, name)
    if name == "smoothing":
        # The config of the fit may list several FWHMs, of which the model selected one.
        includes_selected = bool(expected) and expected < actual
        is_effective_fwhm = given.smoothing == saved.fwhms and not saved.morphometry
        if includes_selected or is_effective_fwhm:
            return
    if actual != expected:
        hint = (
            " To test the model on other classes, give --test-classes." if name == "classes" else ""
        )
        raise UsageError(
            f"{format_flag(name)} is {format_list(sorted(actual))}, but the saved model was fitted "
            f"with {format_list(sorted(expected)) or 'none'}.\n"
            f"Drop the option: --apply uses the model's value.{hint}"
        )


def _normalize_option(settings: Settings, name: str) -> set[str]:
    """Return an option's values as a set of normalized strings, for comparison."""
    value = getattr(settings, name)
    items = value if isinstance(value, tuple) else (value,)
    return {normalize_variable_name(str(getattr(item, "variable", item))) for item in items}
