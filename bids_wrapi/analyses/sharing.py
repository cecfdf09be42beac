"""The saved model for --apply, and the summaries that may leave the site."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from bids_wrapi.analyses.applying import fingerprints
from bids_wrapi.analyses.base import Analysis
from bids_wrapi.analyses.consortium import export, limits
from bids_wrapi.analyses.consortium.overlap import compute_overlap_sketch
from bids_wrapi.analyses.model import GroupResults, Model, ModelFit
from bids_wrapi.analyses.performance import Performance
from bids_wrapi.analyses.uncertainty import Calibration
from bids_wrapi.analyses.weights import Weights
from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.config import Settings
from bids_wrapi.config.loading import make_default_name, to_toml
from bids_wrapi.config.options import GLM_OPTIONS
from bids_wrapi.config.values import ConfoundSpec
from bids_wrapi.confounds.basis import build_confound_matrix
from bids_wrapi.dataset.index import normalize_variable_name
from bids_wrapi.dataset.join import PARTICIPANT_ID
from bids_wrapi.dataset.kinds import CONDITION_ENTITIES, collect_entity_values
from bids_wrapi.derivatives.model import write_model
from bids_wrapi.derivatives.saved import AtlasMetadata, SavedModel, SharedSummary
from bids_wrapi.derivatives.summary import write_summary
from bids_wrapi.errors import format_list
from bids_wrapi.io.naming import compute_fingerprint, to_label

MAX_SHARED_PERMUTATION_COUNT = 10_000


@dataclass(frozen=True)
class Sharing(Analysis):
    """The export of the saved model, and of the files for a consortium.

    Attributes
    ----------
    labels
        The models that get a summary.
    slopes
        By model label, what --share adds to it.
    """

    labels: list[str]
    slopes: dict[str, export.Measurements]

    is_pooled_only = True

    @classmethod
    def compute(cls, fit: ModelFit) -> Self:
        """Select the models with enough subjects for a summary; list the rest in a model note."""
        plan = fit.study.plan
        labels = [
            model.label
            for model in plan.models
            if limits.can_share_summary(plan.design.take(model.rows))
        ]
        titles = [model.title for model in plan.models if model.label not in labels]
        if titles and not plan.design.is_within_subject_study:
            per_class = f", {limits.MIN_SHARED_CLASS_SIZE} a class" if plan.classes else ""
            fit.model.notes.append(
                f"No summary to share is written for {format_list(titles)}: it needs "
                f"{limits.MIN_SHARED_SUBJECT_COUNT} subjects{per_class}."
            )
        return cls(labels, _measure_slopes(fit))

    def write_outputs(self, results: GroupResults, model: Model, directory: Path) -> None:
        """Write the pooled model for --apply, and a summary file for each model in `labels`."""
        saved = _build_saved_model(results, model)
        write_model(directory, saved)
        models = [item for item in results.models if item.label in self.labels]
        for item, shared in zip(models, _build_summaries(results, models), strict=True):
            slopes = None
            if item.label in self.slopes:
                slopes = export.build_shared_slopes(self.slopes[item.label], results, saved)
            sketch = compute_overlap_sketch(saved.training, item.plan.rows)
            write_summary(directory / f"desc-{item.label}_summary.json", shared, sketch, slopes)


def _measure_slopes(fit: ModelFit) -> dict[str, export.Measurements]:
    """Compute what --share releases: for the pooled model, and for all subgroups or none.

    The pooled slopes less those of the other subgroups would disclose a withheld subgroup's.
    """
    plan = fit.study.plan
    if plan.share == "summary":
        return {}
    pooled, *subgroups = plan.models
    measured = {pooled.label: export.measure_slopes(fit.study, pooled)}
    if len(plan.subgroups) == 1:
        return measured | {model.label: measured[pooled.label] for model in subgroups}
    for label, rows in plan.subgroups.items():
        error = limits.find_slope_sharing_error(plan.design.take(rows))
        if error:
            fit.model.notes.append(
                f"Only the summary of all samples has slopes, because in {label} {error}."
            )
            return measured
    return measured | {model.label: export.measure_slopes(fit.study, model) for model in subgroups}


def _build_saved_model(results: GroupResults, model: Model) -> SavedModel:
    """Collect the predictor, settings and training metadata that --apply needs."""
    samples = results.samples
    used = results.settings
    predictor = model.get_analysis(Weights).predictor
    # A selection of subjects does not carry over to new ones; one of conditions does.
    conditions = [
        s for s in used.select if normalize_variable_name(s.variable) in CONDITION_ENTITIES
    ]
    settings = Settings(
        feature=used.feature,
        target=used.target,
        classes=used.classes,
        select=tuple(conditions),
        repeats=used.repeats,
        family=used.family,
        site=used.site,
        confounds=tuple(ConfoundSpec(term.name, bool(term.levels)) for term in predictor.confounds),
        harmonize=used.harmonize,
        machine=used.machine,
        smoothing=(model.selected.values["fwhm"],) if used.smoothing else (),
        morphometry=used.morphometry,
        nonlinear_only=used.nonlinear_only,
        connectivity=used.connectivity,
        **{name: getattr(used, name) for name in ("glm", *GLM_OPTIONS)},
    )
    texts = samples.table[normalize_variable_name(used.target or "")]
    sites = sorted(set(samples.table[normalize_variable_name(used.site)])) if used.site else []
    rows = [feature.rows for feature in results.features]
    calibration = model.get_analysis(Calibration)
    return SavedModel(
        settings=settings,
        predictor=predictor,
        masks={feature.name: feature.mask for feature in results.features},
        classes={
            name: sorted(set(texts[samples.target == index]))
            for index, name in enumerate(samples.classes)
        },
        kinds={
            name: collect_entity_values(file for files in maps for file in files)
            for name, maps in samples.maps.items()
        },
        gap_line=None if samples.classes else calibration.fit_gap_line(),
        template=results.morphometry.template if results.morphometry else None,
        sites=sites,
        uncertainty=calibration.build_uncertainty(fingerprints.compute_sample_keys(rows)),
        class_means=_fit_class_means(results, model) if samples.classes else None,
        training=fingerprints.compute_sample_fingerprints(results.bids_dir, samples, used, rows),
    )


def _fit_class_means(results: GroupResults, model: Model) -> Floats:
    """Return the coefficients of the held-out decisions on the class indicators and confounds."""
    samples = results.samples
    terms = model.get_analysis(Weights).predictor.confounds
    decisions = model.get_analysis(Performance).held_out.decisions
    assert decisions is not None
    values = [
        pd.factorize(samples.confounds[term.name], sort=True)[0]
        if term.levels
        else samples.confounds[term.name].to_numpy()
        for term in terms
    ]
    indicators = samples.target[:, None] == np.arange(len(samples.classes))
    regressors = np.hstack([indicators, build_confound_matrix(terms, values, len(indicators))])
    return np.linalg.lstsq(regressors, decisions.T, rcond=1e-8)[0]


def _build_summaries(results: GroupResults, models: list[Model]) -> list[SharedSummary]:
    """Build each model's shareable summary: scores, regional weights, settings and fingerprints."""
    settings = results.settings
    subjects = results.samples.table[PARTICIPANT_ID]
    checksums = sorted(item.checksum for feature in results.features for item in feature.maps)
    dataset = (
        str(results.bids_dir),
        fingerprints.compute_file_checksums(results.samples.tables_read),
    )
    cohort = compute_fingerprint(dataset, sorted(set(subjects)))
    order = _draw_fit_order(cohort, settings.n_permutations)
    design = settings.site, settings.compare, settings.family, sorted(results.samples.confounds)
    atlases = {
        atlas.label: AtlasMetadata(atlas.fingerprint, atlas.names)
        for feature in results.features
        for atlas in feature.atlases
    }
    summaries = []
    for model in models:
        regions = {
            key: replace(s, nw=s.nw[order], z=s.z[order]) for key, s in model.regions.items()
        }
        members = sorted(set(subjects.iloc[model.plan.rows]))
        shared = SharedSummary(
            summary=replace(model.summary, regions=regions),
            labels=_list_labels(settings, model),
            analysis=compute_fingerprint(checksums, to_toml(settings)),
            subjects=compute_fingerprint("subjects", dataset, members),
            permutations=compute_fingerprint(cohort, settings.seed, len(order), design),
            settings=_export_settings(results, model),
            atlases=atlases,
        )
        summaries.append(shared)
    return summaries


def _draw_fit_order(cohort: str, n_permutations: int) -> Ints:
    """Return fit indices: 0, and then the permutations shuffled with `cohort` as the seed.

    Sites with one seed and the same list of labels draw the same permutations, and what those
    retain of a real effect would make the null rankings too similar. Analyses of the same subjects
    in the same dataset get the same order, as their shared noise requires.
    """
    n_shared = min(n_permutations, MAX_SHARED_PERMUTATION_COUNT)
    return np.append(0, 1 + np.random.default_rng(int(cohort, 16)).permutation(n_shared))


def _list_labels(settings: Settings, model: Model) -> list[str]:
    """List display labels by preference, without a default name that may identify subjects."""
    is_default = settings.name in (make_default_name(settings), make_default_name(settings, True))
    selected = [normalize_variable_name(selection.variable) for selection in settings.select]
    name = "" if is_default and PARTICIPANT_ID in selected else to_label(settings.name or "")
    if not model.is_pooled:
        return [model.label, name + model.label]
    n_samples = len(model.plan.rows)
    only_subgroup = [item.label for item in model.subgroups if len(item.plan.rows) == n_samples]
    labels = [*only_subgroup, name] if is_default else [name, *only_subgroup]
    return [label for label in labels if label] or [model.label]


def _export_settings(results: GroupResults, model: Model) -> dict[str, object]:
    """Return the settings that should match between compared summaries, without any path."""
    settings = results.settings
    morphometry = results.morphometry
    embeddings = [item.mask.embedding.kind for item in results.features if item.mask.embedding]
    return {
        **({"connectivity": embeddings} if embeddings else {}),
        "target": normalize_variable_name(settings.target or ""),
        "classes": list(results.samples.classes),
        "machine": results.plan.estimator.name,
        "svm_c": sorted(settings.svm_c),
        "mkl_kernels": settings.mkl_kernels,
        "smoothing": [
            [settings.get_fwhm(feature.name, fwhm) for fwhm in results.plan.fwhms]
            for feature in results.features
        ],
        "confounds": sorted(results.samples.confounds),
        "harmonize": settings.harmonize,
        "standardize": settings.standardize,
        "repeats": settings.repeats,
        "cv": model.plan.cv,
        "family": settings.family is not None,
        "maps": [
            collect_entity_values(file for row in model.plan.rows for file in maps[row])
            for maps in results.samples.maps.values()
        ],
        "template": compute_fingerprint(morphometry.template.tissues) if morphometry else None,
        "space": [feature.space_label for feature in results.features],
        "grid": [feature.mask.space.get_descriptor() for feature in results.features],
        "mask": [compute_fingerprint(feature.mask.voxels) for feature in results.features],
    }
