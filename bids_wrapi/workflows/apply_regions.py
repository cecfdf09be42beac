"""--apply with --test-classes: the saved model's regions against those of the test classes."""

from dataclasses import replace
from pathlib import Path

from bids_wrapi.analyses.agreement import compare_models
from bids_wrapi.analyses.applying.results import AppliedResults
from bids_wrapi.analyses.cross_decoding.planning import MODEL_LABELS
from bids_wrapi.analyses.model import Model
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.regions import Regions
from bids_wrapi.analyses.weights import Weights
from bids_wrapi.config import Settings
from bids_wrapi.dataset.join import PARTICIPANT_ID
from bids_wrapi.derivatives.model import get_model_path
from bids_wrapi.derivatives.saved import SavedModel
from bids_wrapi.derivatives.summary import read_summary
from bids_wrapi.errors import UserError, format_list
from bids_wrapi.io.atomic import create_scratch_directory
from bids_wrapi.workflows.group import store_features
from bids_wrapi.workflows.jobs import Job, prepare_jobs

SUMMARY_FILE_NAME = "desc-all_summary.json"


def compare_regions(results: AppliedResults, saved: SavedModel, output_dir: Path) -> AppliedResults:
    """Fit a model of --test-classes to the scored subjects, and compare the two models' regions.

    The saved model's regions are in the summary beside it.

    Returns
    -------
    results
        With `agreements`, or with a note on why there are none. Unchanged without --test-classes.
    """
    settings = results.settings
    if not (settings.apply and settings.test_classes and results.scores):
        return results

    def skip(reason: str) -> AppliedResults:
        note = f"The two models' regions are not compared: {reason}"
        return replace(results, notes=[*results.notes, note])

    path = get_model_path(settings.apply).with_name(SUMMARY_FILE_NAME)
    if not path.is_file():
        return skip(f"that needs the saved model's {SUMMARY_FILE_NAME} beside it.")
    try:
        shared = read_summary(path)
        fit_count = min(len(scores.nw) for scores in shared.summary.regions.values())
        test_settings = _build_test_settings(results, fit_count - 1)
        (job,) = prepare_jobs(results.bids_dir, output_dir, [test_settings], None)
        atlases = {
            (feature.name, atlas.label): atlas
            for feature in job.inputs
            for atlas in feature.atlases
            if atlas.names
            and (feature.name, atlas.label) in shared.summary.regions
            and shared.atlases[atlas.label].fingerprint == atlas.fingerprint
        }
        if not atlases:
            return skip(f"give the --atlas of the saved model ({format_list(shared.atlases)}).")
        model = _fit_test_model(job, output_dir)
    except UserError as error:
        return skip(str(error))

    class_sets = saved.classes, results.samples.classes
    summaries = [
        replace(summary, label=label, title=" against ".join(classes))
        for summary, label, classes in zip(
            (shared.summary, model.summary), MODEL_LABELS, class_sets, strict=True
        )
    ]
    notes = model.notes
    if not shared.summary.is_above_chance:
        notes.append(
            "The saved model was not shown to predict its own classes, so a score on other classes "
            "is no evidence of a shared pattern."
        )
    return replace(
        results,
        agreements=[compare_models(summaries, *key) for key in atlases],
        region_names={atlas.label: atlas.names for atlas in atlases.values()},
        notes=[*results.notes, *notes],
    )


def _build_test_settings(results: AppliedResults, n_permutations: int) -> Settings:
    """Return the options that fit one model of --test-classes to the scored subjects.

    Those share no subject or relative with the saved model, so the models' noise is independent.
    """
    settings = results.settings
    subjects = results.samples.table[PARTICIPANT_ID].iloc[results.scored_rows]
    return replace(
        settings,
        apply=None,
        classes=settings.test_classes,
        test_classes=(),
        participant_label=tuple(subjects.unique()),
        harmonize=settings.harmonize if settings.site else "none",
        reference=None,
        localize=("none",),
        n_permutations=n_permutations,
        detected=settings.detected | {"site"},  # a given site would get models of its own
    )


def _fit_test_model(job: Job, output_dir: Path) -> Model:
    """Fit the pooled model of `job` with its regions, and write no result."""
    executor = job.create_executor()
    with create_scratch_directory(job.settings.work_dir or output_dir) as scratch:
        features, _, _ = store_features(job, scratch, executor)
        return run_analyses(job.plan, features, executor, (Weights, Regions))[0]
