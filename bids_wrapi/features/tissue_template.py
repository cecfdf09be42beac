"""The tissue template that morphometric features are measured from and masked by."""

from typing import NamedTuple

from bids_wrapi.array_types import Bools, Floats
from bids_wrapi.features.mask import MIN_TISSUE_FRACTION
from bids_wrapi.spaces.volume import VolumeSpace


class TissueTemplate(NamedTuple):
    """Gray and white matter probabilities on a grid.

    Attributes
    ----------
    tissues : shape (2, grid.size)
    is_registration_target
        Whether the subjects were registered to this template.
    regularization
        The weights of the built-in registration's metric. Empty if another tool registered them.
    is_skull_stripped
        Whether the raw scans had no skull. None if only some had, or there were no raw scans.
    """

    tissues: Floats
    grid: VolumeSpace
    is_registration_target: bool = False
    regularization: tuple[float, ...] = ()
    is_skull_stripped: bool | None = None

    @property
    def brain(self) -> Bools:
        """The brain mask, shape (grid.size,)."""
        return self.tissues.sum(axis=0) > MIN_TISSUE_FRACTION
