"""Masks and atlases as they were used, under tpl-<space>/."""

from functools import singledispatch
from pathlib import Path

import numpy as np
import pandas as pd

from bids_wrapi.array_types import Floats
from bids_wrapi.derivatives.files import write_image, write_table
from bids_wrapi.features.inputs import FeatureInput
from bids_wrapi.io.atomic import write_json
from bids_wrapi.io.naming import compute_fingerprint, to_label
from bids_wrapi.spaces.space import Space
from bids_wrapi.spaces.volume import VolumeSpace


def write_templates(output_dir: Path, feature: FeatureInput) -> dict[str, str]:
    """Write a volume feature's mask and atlases under tpl-<space>/; nothing for other spaces.

    Returns
    -------
    paths
        Relative to `output_dir`, under the keys `mask` and `atlas-<label>`.
    """
    return _write_templates(feature.mask.space, output_dir, feature)


@singledispatch
def _write_templates(space: Space, output_dir: Path, feature: FeatureInput) -> dict[str, str]:
    """Write nothing: BIDS does not yet define these files for spaces other than volumes."""
    return {}


@_write_templates.register
def _write_volumes(grid: VolumeSpace, output_dir: Path, feature: FeatureInput) -> dict[str, str]:
    mask = feature.mask.to_volume(np.ones(len(feature.mask.voxels), np.uint8))
    path = get_template_path(
        output_dir, feature.space_label, f"desc-{feature.name}{_hash_volume(grid, mask)}_mask"
    )
    write_image(path, grid.to_image(mask), Type="Brain", Description=feature.mask.rule)
    paths = {"mask": path.relative_to(output_dir).as_posix()}

    for atlas in feature.labeled_atlases:
        desc = _hash_volume(grid, atlas.volume, atlas.names)
        path = get_template_path(
            output_dir, feature.space_label, f"atlas-{atlas.label}_desc-{desc}_dseg"
        )
        paths[f"atlas-{atlas.label}"] = path.relative_to(output_dir).as_posix()
        write_image(path, grid.to_image(atlas.volume))
        names = pd.DataFrame({"index": list(atlas.names), "name": list(atlas.names.values())})
        write_table(path.with_suffix("").with_suffix(".tsv"), names)
        license_text = (
            "BSD-3-Clause, as part of MRIcron" if atlas.is_bundled else "That of its source"
        )
        description = {"Name": atlas.label, "License": license_text}
        write_json(output_dir / f"atlas-{atlas.label}_description.json", description)
    return paths


def get_template_path(output_dir: Path, space_label: str, ending: str) -> Path:
    """Return the path `tpl-<label>/anat/tpl-<label>_<ending>.nii.gz` under `output_dir`.

    Parameters
    ----------
    space_label
        Converted to the BIDS label; `custom` if that is empty.
    ending
        The remaining entities and the suffix, such as `desc-gm_mask`.
    """
    template = f"tpl-{to_label(space_label) or 'custom'}"
    return output_dir / template / "anat" / f"{template}_{ending}.nii.gz"


def write_tissue_template(path: Path, tissues: Floats, grid: VolumeSpace) -> None:
    """Write a tissue template as a 4D NIfTI image with a sidecar.

    Parameters
    ----------
    tissues : shape (2, grid.size)
        Gray and white matter probabilities.
    """
    text = "The grey and white matter probabilities of a template. --template takes it."
    write_image(path, grid.to_image(tissues.astype(np.float32)), Description=text)


def _hash_volume(grid: VolumeSpace, volume: np.ndarray, *more: object) -> str:
    """Return an 8-digit hash of the arguments, so that different volumes get different names."""
    return compute_fingerprint(volume, grid.get_descriptor(), *more)[:8]
