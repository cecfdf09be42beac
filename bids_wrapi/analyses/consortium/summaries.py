"""Comparison of sites from the summaries that they share."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from bids_wrapi.analyses.agreement import ALL_MODELS, compare_models
from bids_wrapi.analyses.consortium.inputs import describe_source, select_labels
from bids_wrapi.analyses.consortium.overlap import estimate_shared_count
from bids_wrapi.analyses.consortium.results import Consortium
from bids_wrapi.analyses.consortium.synthesis import Synthesis, synthesize_sites
from bids_wrapi.derivatives.saved import SharedSummary
from bids_wrapi.derivatives.summary import SiteFiles, read_site_files
from bids_wrapi.errors import DataError, UsageError, format_list
from bids_wrapi.model_selection.summary import Summary


def compare_summaries(files: Sequence[tuple[str, Path]]) -> Consortium:
    """Read the summaries, validate that they are comparable, and compare and pool the sites.

    Parameters
    ----------
    files
        Each summary's label and path. An empty label selects one that the summary proposes.
    """
    inputs = []
    for label, path in files:
        file = read_site_files(path)
        inputs.append(file._replace(shared=replace(file.shared, labels=[label])) if label else file)
    _validate_overlap(inputs)
    inputs, notes = _exclude_pooled_models(inputs)
    if len(inputs) < 2:
        raise UsageError(" ".join([*notes, "Give the summaries of two or more sites."]))
    _validate_common_regions(inputs)
    dependent_pair = _find_dependent_pair(inputs)
    candidates = [file.shared.labels for file in inputs]
    paths = [file.path for file in inputs]
    by_label = dict(zip(select_labels(candidates, paths), inputs, strict=True))
    notes += _describe_differing_settings(by_label)

    fit_counts = {
        label: min(len(scores.nw) for scores in file.shared.summary.regions.values())
        for label, file in by_label.items()
    }
    n_fits = min(fit_counts.values())
    if n_fits < max(fit_counts.values()):
        labels = format_list(label for label, count in fit_counts.items() if count == n_fits)
        notes.append(f"Only {n_fits - 1} permutations are used, as {labels} ran no more.")
    models = [
        replace(_select_first_fits(file.shared.summary, n_fits), label=label, title=label)
        for label, file in by_label.items()
    ]
    agreements = [compare_models(models, *key) for key in models[0].regions]
    synthesis = Synthesis()
    if dependent_pair is None:
        synthesis, agreements = synthesize_sites(by_label, agreements)
    elif any(file.slopes for file in inputs):
        notes.append(
            f"{dependent_pair} have subjects in common, so no slopes are compared or pooled. "
            "One run with --compare has the paired test of a difference."
        )
    return Consortium(
        models=models,
        sources={label: describe_source(file.path) for label, file in by_label.items()},
        region_names={label: atlas.regions for label, atlas in inputs[0].shared.atlases.items()},
        agreements=agreements,
        notes=notes + synthesis.notes,
        synthesis=synthesis,
        unchecked=[label for label, file in by_label.items() if not file.sketch],
    )


def _select_first_fits(summary: Summary, n_fits: int) -> Summary:
    """Return a copy of `summary` whose regional scores have only the first `n_fits` fits."""
    regions = {
        key: replace(scores, nw=scores.nw[:n_fits], z=scores.z[:n_fits])
        for key, scores in summary.regions.items()
    }
    return replace(summary, regions=regions)


def _validate_overlap(inputs: list[SiteFiles]) -> None:
    """Raise DataError for a repeated summary, or for one cohort with different permutations."""
    by_model: dict[tuple[str, str], SiteFiles] = {}
    for file in inputs:
        first = by_model.setdefault((file.shared.analysis, file.shared.summary.label), file)
        if first is not file:
            raise DataError(f"{first.path} and {file.path} are the same summary.\nGive it once.")
    by_cohort: dict[str, SiteFiles] = {}
    for file in inputs:
        first = by_cohort.setdefault(file.shared.subjects, file)
        if first.shared.permutations != file.shared.permutations:
            raise DataError(
                f"{first.path} and {file.path} have the same subjects but different permutations, "
                "so their shared noise would appear as similarity.\nRun both with the same "
                "subjects, --seed, --n-permutations, --site, --compare, --family and --confounds."
            )


def _find_dependent_pair(inputs: list[SiteFiles]) -> str | None:
    """Name two summaries that share subjects; raise DataError unless they are permuted together."""
    dependent_pair = None
    for a, b in combinations(inputs, 2):
        total_count = a.shared.summary.n_subjects + b.shared.summary.n_subjects
        count = estimate_shared_count(a.sketch, b.sketch, total_count)
        if count and a.shared.permutations != b.shared.permutations:
            raise DataError(
                f"{a.path} and {b.path} share about {count} subjects, whose noise would appear as "
                "similarity.\nHave one site exclude them, or compare the groups in one run with "
                "--compare."
            )
        if count or a.shared.subjects == b.shared.subjects:
            dependent_pair = f"{a.path} and {b.path}"
    return dependent_pair


def _exclude_pooled_models(inputs: list[SiteFiles]) -> tuple[list[SiteFiles], list[str]]:
    """Exclude the pooled model of an analysis whose subgroups are given too; return notes."""
    with_subgroups = {
        file.shared.analysis for file in inputs if file.shared.summary.label != ALL_MODELS
    }
    included = []
    notes = []
    for file in inputs:
        if file.shared.summary.label == ALL_MODELS and file.shared.analysis in with_subgroups:
            notes.append(f"{file.path} is excluded: it pools the subjects of other summaries.")
        else:
            included.append(file)
    return included, notes


def _validate_common_regions(inputs: list[SiteFiles]) -> None:
    """Raise DataError unless all summaries have the same atlases and features."""
    first, *others = inputs
    for file in others:
        if file.shared.atlases != first.shared.atlases:
            option, format_values = "atlas", _format_atlases
        elif set(file.shared.summary.regions) != set(first.shared.summary.regions):
            option, format_values = "feature", _format_features
        else:
            continue
        raise DataError(
            f"The summaries differ in their {option}, so their regions cannot be compared:\n"
            f"  {format_values(first.shared)} in {first.path}\n"
            f"  {format_values(file.shared)} in {file.path}\n"
            f"Have all sites run one config file, with the same --{option}."
        )


def _format_atlases(shared: SharedSummary) -> str:
    return format_list(
        f"{label} ({len(atlas.regions)} regions, fingerprint {atlas.fingerprint})"
        for label, atlas in sorted(shared.atlases.items())
    )


def _format_features(shared: SharedSummary) -> str:
    return ", ".join(sorted({feature for feature, _ in shared.summary.regions}))


def _describe_differing_settings(by_label: dict[str, SiteFiles]) -> list[str]:
    """Return a note for each setting that differs between the summaries."""
    notes = []
    for key in dict.fromkeys(key for file in by_label.values() for key in file.shared.settings):
        labels_by_value = defaultdict(list)
        for label, file in by_label.items():
            value = json.dumps(file.shared.settings.get(key), ensure_ascii=False)
            labels_by_value[value].append(label)
        if len(labels_by_value) > 1:
            parts = (f"{text} at {format_list(labels)}" for text, labels in labels_by_value.items())
            notes.append(f"The sites differ in {key}: {format_list(parts, 4)}.")
    return notes
