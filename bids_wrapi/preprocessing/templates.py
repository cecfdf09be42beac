"""The tissue template of a pipeline's deformations: the cohort's mean, or a saved model's."""

from collections.abc import Sequence

import numpy as np

from bids_wrapi.derivatives.morphometry import ScanFiles
from bids_wrapi.derivatives.templates import get_template_path, write_tissue_template
from bids_wrapi.errors import DataError
from bids_wrapi.features.tissue_template import TissueTemplate
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.morphometry import read_template
from bids_wrapi.preprocessing.scans import ScanIndex
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.volume import VolumeSpace

# The largest difference in probability between two copies of one template.
MAX_TEMPLATE_DIFFERENCE = 0.02


def compute_mean_template(
    index: ScanIndex, scans: Sequence[ScanFiles], grid: VolumeSpace, executor: Executor
) -> tuple[TissueTemplate, str]:
    """Compute and cache the Jacobian-weighted mean tissue template of `scans`.

    It is sum(J f) / sum(J), about which their momenta sum to 0.

    Returns
    -------
    template
        On `grid`. It is cached in the output directory.
    description
        Its origin and file name, for the report.
    """
    key = compute_fingerprint([scan.key for scan in scans])
    space_label = scans[0].registration.space_label
    path = get_template_path(index.output_dir, space_label, f"desc-cohort{key}_morph")
    if not path.is_file():
        tissues = np.zeros((2, grid.size))
        weights = np.zeros(grid.size)
        results = executor.map(ScanFiles.read_modulated, scans, "Averaging tissues")
        for jacobian, modulated in results:
            tissues += modulated
            weights += np.nan_to_num(jacobian)
        mean = np.clip(tissues / np.where(weights > 0, weights, np.inf), 0, 1)
        write_tissue_template(path, mean, grid)
    return TissueTemplate(read_template(path, grid), grid), f"the cohort's mean, {path.name}"


def validate_saved_template(index: ScanIndex, saved: TissueTemplate, grid: VolumeSpace) -> None:
    """Raise DataError unless the scans, which are on `grid`, were registered as for `saved`.

    Parameters
    ----------
    saved
        A saved model's template. If its subjects were registered to it, the new scans' template
        must equal it within MAX_TEMPLATE_DIFFERENCE.
    """
    if not saved.grid.matches(grid):
        raise DataError(
            "The deformations are not on the saved model's voxel grid.\n"
            f"  found:    {grid}\n  expected: {saved.grid}\nRegister as for its subjects."
        )
    actual = index.find_template(grid) if saved.is_registration_target else None
    if actual and np.abs(actual[0].tissues - saved.tissues).max() > MAX_TEMPLATE_DIFFERENCE:
        raise DataError(
            f"These subjects were registered to {actual[1]}, which is not the saved model's "
            "template.\nRegister them to that one, with Shoot's existing-template mode."
        )
