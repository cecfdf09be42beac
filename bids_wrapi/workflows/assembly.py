"""From samples and prepared maps to the inputs of an analysis."""

from bids_wrapi.config import Settings
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.features.inputs import FeatureInput, assemble_feature_input
from bids_wrapi.features.mask import MaskFile
from bids_wrapi.features.prepared import PreparedMaps
from bids_wrapi.preprocessing.registration_checks import Morphometry, validate_registrations
from bids_wrapi.preprocessing.sources import is_masked_by_template
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.atlas import Atlas


def build_feature_input(
    name: str,
    samples: Samples,
    prepared: PreparedMaps,
    atlases: list[Atlas],
    mask_file: MaskFile | None,
    settings: Settings,
    morphometry: Morphometry | None,
    executor: Executor,
) -> FeatureInput:
    """Return one feature's aligned maps, mask and atlases, after validating any registrations.

    Parameters
    ----------
    morphometry
        If given, its template's brain mask limits the features that have values outside the brain.
    """
    brain = None
    if morphometry:
        validate_registrations(morphometry.checks)
        brain = morphometry.template.brain if is_masked_by_template(name, settings) else None
    return assemble_feature_input(
        name, samples, prepared, atlases, mask_file, settings, brain, executor
    )
