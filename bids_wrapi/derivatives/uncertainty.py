"""Conversion between `Uncertainty` and its record in desc-all_model.json."""

from bids_wrapi.derivatives.saved import HeldOutSample, Uncertainty
from bids_wrapi.derivatives.schemas import ErrorScaleRecord, ProbabilityRecord, UncertaintyRecord
from bids_wrapi.derivatives.stored import validate_array
from bids_wrapi.model_selection.calibration import ErrorScale, ProbabilityModel


def export_uncertainty(uncertainty: Uncertainty | None) -> UncertaintyRecord | None:
    """Convert a model's uncertainty to its stored form.

    Returns
    -------
    record
        None if `uncertainty` is.
    """
    if uncertainty is None:
        return None
    return UncertaintyRecord(
        output_sd=uncertainty.output_sd,
        prediction_sd=_export_scale(uncertainty.prediction_sd),
        gap_sd=_export_scale(uncertainty.gap_sd),
        held_out={
            key: (sample.prediction, sample.baseline)
            for key, sample in uncertainty.held_out.items()
        },
        probability=_export_probability(uncertainty.probability),
        new_site_probability=_export_probability(uncertainty.new_site_probability),
    )


def restore_uncertainty(record: UncertaintyRecord | None, class_count: int) -> Uncertainty | None:
    """Convert the stored form of a model's uncertainty; raise ValueError for a wrong shape.

    Parameters
    ----------
    class_count
        0 for a regression.
    """
    if record is None:
        return None
    return Uncertainty(
        output_sd=record.output_sd,
        prediction_sd=_restore_scale(record.prediction_sd),
        gap_sd=_restore_scale(record.gap_sd),
        held_out={key: HeldOutSample(*values) for key, values in record.held_out.items()},
        probability=_restore_probability(record.probability, class_count),
        new_site_probability=_restore_probability(record.new_site_probability, class_count),
    )


def _export_scale(scale: ErrorScale | None) -> ErrorScaleRecord | None:
    return None if scale is None else ErrorScaleRecord(scale.pooled, scale.by_site, scale.new_site)


def _restore_scale(record: ErrorScaleRecord | None) -> ErrorScale | None:
    return None if record is None else ErrorScale(record.pooled, record.by_site, record.new_site)


def _export_probability(model: ProbabilityModel | None) -> ProbabilityRecord | None:
    return None if model is None else ProbabilityRecord(model.slope, model.intercepts.tolist())


def _restore_probability(
    record: ProbabilityRecord | None, class_count: int
) -> ProbabilityModel | None:
    if record is None:
        return None
    intercepts = validate_array("intercepts", record.intercepts, class_count)
    return ProbabilityModel(record.slope, intercepts)
