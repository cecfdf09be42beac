"""The tissue template as saved models and shared files store it."""

from bids_wrapi.array_types import Floats
from bids_wrapi.derivatives.schemas import PreprocessingRecord
from bids_wrapi.derivatives.stored import validate_array
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.spaces.volume import VolumeSpace


def export_preprocessing(template: TissueTemplate | None) -> PreprocessingRecord | None:
    """Return the record of the built-in preprocessing, or None if it was not used.

    Parameters
    ----------
    template
        An analysis's template, if it has one.
    """
    if template is None or not template.regularization:
        return None
    return PreprocessingRecord(1, list(template.regularization), template.is_skull_stripped)


def restore_template(
    tissues: Floats, grid: VolumeSpace, is_target: bool, record: PreprocessingRecord | None
) -> TissueTemplate:
    """Return a stored template, raising ValueError if its shape is wrong.

    Parameters
    ----------
    tissues : shape (2, grid.size)
    is_target
        Whether the subjects were registered to it.
    record
        The result of `export_preprocessing`.
    """
    tissues = validate_array("template", tissues, 2, grid.size)
    if record is None:
        return TissueTemplate(tissues, grid, is_target)
    weights = tuple(record.regularization)
    return TissueTemplate(tissues, grid, is_target, weights, record.is_skull_stripped)
