"""--preprocess: the choice between a pipeline's registrations and the raw scans."""

from dataclasses import replace

from bids_wrapi.config import Settings
from bids_wrapi.dataset.index import MapFile, normalize_entity_name
from bids_wrapi.dataset.registrations import (
    BUILT_IN,
    SCAN_ENTITIES,
    find_t1w_scans,
    index_registrations,
)
from bids_wrapi.dataset.specs import Query, filter_maps, read_filters
from bids_wrapi.errors import NothingSelectedError, UsageError
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.preprocessing.scans import ScanIndex
from bids_wrapi.preprocessing.t1w.source import RawScanIndex


def choose_scans(index: ScanIndex, saved: TissueTemplate | None, omits_rejected: bool) -> ScanIndex:
    """Return `index` with a pipeline's registrations, or else the raw scans; never a mixture.

    Parameters
    ----------
    index
        Without registrations.
    saved
        A saved model's template. New scans must be preprocessed as its subjects were.
    omits_rejected
        As in `RawScanIndex`.
    """
    settings = index.settings
    preprocess = _resolve_preprocess(settings, saved)
    roots = settings.derivatives or [index.bids_dir]
    found = [] if preprocess == "always" else index_registrations(roots)
    query = _read_scan_query(settings)
    # Our own results may be those of a job array that is still running.
    registrations = [scan for scan in found if scan.tool != BUILT_IN]
    raw_scans = []
    if preprocess != "never" and not registrations:
        raw_scans = filter_maps(find_t1w_scans(index.bids_dir, settings.select), query)
    if raw_scans:
        arguments = index.bids_dir, index.output_dir, settings, index.run_tasks
        return RawScanIndex(*arguments, (), raw_scans, saved, omits_rejected)
    if preprocess == "always":
        origin = "The saved model was fitted on raw scans" if saved else "--preprocess is always"
        raise NothingSelectedError(
            f"{origin}, but no sub-*/[ses-*/]anat/*_T1w.nii[.gz] in {index.bids_dir} is selected.\n"
            "Give the raw dataset as BIDS_DIR, and check --select."
        )
    if registrations and isinstance(settings.template, str):
        raise UsageError(
            f"--template {settings.template} is for raw scans, but the deformations of "
            f"{registrations[0].tool} were found.\nDrop --template to use them, or add "
            "--preprocess always to register the raw scans instead."
        )
    matching = [
        scan
        for scan in registrations or found
        if filter_maps([MapFile(scan.subject, scan.deformation, scan.variables)], query)
    ]
    return replace(index, registrations=matching)


def _read_scan_query(settings: Settings) -> Query:
    """Return the entities of --bids-filter-file that choose among a subject's scans."""
    queries = read_filters(settings.bids_filter_file, settings.filter_names)
    return {
        entity: values
        for name in ("", "t1w", *settings.morphometry)
        for entity, values in queries.get(name, {}).items()
        if normalize_entity_name(entity) in SCAN_ENTITIES
    }


def _resolve_preprocess(settings: Settings, saved: TissueTemplate | None) -> str:
    """Return --preprocess, or the value that a saved model requires."""
    if saved is None:
        # A model may have been fitted on another tool's volumes, so ours must be asked for.
        return "never" if settings.apply and settings.preprocess == "auto" else settings.preprocess
    required = "always" if saved.regularization else "never"
    if settings.preprocess not in ("auto", required):
        origin = "raw scans" if saved.regularization else "another pipeline's deformations"
        raise UsageError(
            f"--preprocess is {settings.preprocess}, but the saved model was fitted on {origin}, "
            "and does not carry over to other preprocessing.\nDrop --preprocess."
        )
    return required
