"""The searchlight's spheres: the voxels of a mask within a radius of each of its voxels."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bids_wrapi.array_types import Ints
from bids_wrapi.errors import UsageError
from bids_wrapi.spaces.space import Space
from bids_wrapi.spaces.volume import SAME_POSITION_MM, VolumeSpace

DEFAULT_RADIUS_MM = 6.0
MAX_SPHERE_VOXEL_COUNT = 5000


@dataclass(frozen=True)
class Spheres:
    """One sphere around each voxel of a mask.

    Attributes
    ----------
    radius
        In mm.
    positions : shape (n_elements,)
        The voxels' ascending flat indices in a grid that is padded by the radius.
    offsets : shape (n_offsets,)
        The flat indices of a whole sphere in that grid, relative to its center.
    """

    radius: float
    positions: Ints
    offsets: Ints

    @classmethod
    def from_mask(cls, space: Space, voxels: Ints, radius: float | None) -> Self | None:
        """Build the spheres of the mask `voxels`; return None unless `space` is a volume.

        `radius` defaults to DEFAULT_RADIUS_MM, or to the longest voxel edge if that is larger.
        UsageError is raised if a sphere would have one voxel, or too many.
        """
        if not isinstance(space, VolumeSpace):
            return None
        radius = radius or max(DEFAULT_RADIUS_MM, round(float(space.voxel_sizes.max()), 3))
        reach = radius + SAME_POSITION_MM
        axes = space.affine[:3, :3]
        extents = (reach * np.linalg.norm(np.linalg.inv(axes), axis=1)).astype(int)
        extents = np.minimum(extents, np.array(space.shape) - 1)
        steps = np.indices(2 * extents + 1).reshape(3, -1).T - extents
        steps = steps[np.linalg.norm(steps @ axes.T, axis=1) <= reach]
        if not 1 < len(steps) <= MAX_SPHERE_VOXEL_COUNT:
            raise UsageError(
                f"A searchlight of radius {radius:g} mm has {len(steps):,} of the maps' voxels "
                f"({space}); from 2 to {MAX_SPHERE_VOXEL_COUNT:,} are supported.\n"
                "Change --searchlight-radius."
            )
        strides = np.cumprod([1, *(space.shape + 2 * extents)[:2]])
        indices = np.column_stack(np.unravel_index(voxels, space.shape, order="F"))
        return cls(radius, (indices + extents) @ strides, np.sort(steps @ strides))

    def find_members(self, centers: slice) -> Ints:
        """Return the mask indices in the spheres of `centers`, shape (n_centers, n_offsets).

        Each row is descending, and so ends with a -1 for each voxel outside the mask.
        """
        positions = self.positions[centers, None] + self.offsets
        indices = np.searchsorted(self.positions, positions).clip(max=len(self.positions) - 1)
        members = np.where(self.positions[indices] == positions, indices, -1)
        return np.sort(members, axis=1)[:, ::-1]
