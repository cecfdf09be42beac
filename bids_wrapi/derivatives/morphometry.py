"""Each scan's morphometry files, which are reused while their sources are unchanged."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from bids_wrapi import __version__
from bids_wrapi.array_types import Floats
from bids_wrapi.dataset.registrations import SCAN_ENTITIES, Registration
from bids_wrapi.derivatives.files import write_image
from bids_wrapi.io.atomic import write_json
from bids_wrapi.io.naming import (
    compute_fingerprint,
    get_subject_directory_name,
    get_subject_prefix,
    to_label,
)
from bids_wrapi.spaces.images import ImageFile
from bids_wrapi.spaces.volume import VolumeSpace

TISSUE_KINDS = ("rigid", "warped", "modulated")
HEAD_SIZE_KINDS = ("modulated", "jacobian", "logjacobian", "momentum")
DESCRIPTIONS = {
    "rigid": "Tissue probability after the rigid part of the deformation.",
    "warped": "Tissue probability after the deformation.",
    "modulated": "Warped tissue times the Jacobian determinant.",
    "jacobian": "The Jacobian determinant: the subject's volume for each unit of the template's.",
    "logjacobian": "The natural logarithm of the Jacobian determinant.",
    "divergence": "The divergence of the initial velocity.",
    "momentum": "Unsmoothed scalar momentum: grey against white, then both against the rest.",
}
_ENTITIES = SCAN_ENTITIES | {"space": "space", "cohort": "cohort"}


class ImageSidecar(msgspec.Struct, rename="pascal"):
    """The schema of a morphometry image's sidecar."""

    description: str
    sources: list[str]
    spatial_reference: str
    source_fingerprint: str


class MeasuresSidecar(msgspec.Struct, rename="pascal"):
    """The schema of the `*_morph.json` files that cache a scan's volumes and checks."""

    source_fingerprint: str
    figures: dict[str, Any]


Sidecar = TypeVar("Sidecar", ImageSidecar, MeasuresSidecar)


def get_scan_prefix(output_dir: Path, subject: str, variables: dict[str, str]) -> Path:
    """Return the directory and the leading entities of a scan's output files.

    Parameters
    ----------
    subject, variables
        The scan's id without `sub-`, and its entities, of which any space comes last.
    """
    parts = {
        entity: f"{entity}-{to_label(variables[key])}"
        for key, entity in _ENTITIES.items()
        if key in variables
    }
    subject_directory = output_dir / get_subject_directory_name(f"sub-{subject}")
    prefix = "_".join([get_subject_prefix(f"sub-{subject}"), *parts.values()])
    return subject_directory / parts.get("ses", "") / "anat" / prefix


def read_sidecar(path: Path, schema: type[Sidecar], fingerprint: str) -> Sidecar | None:
    """Return a decoded sidecar, or None if it is missing, invalid or from other sources.

    Parameters
    ----------
    fingerprint
        That of the present sources.
    """
    try:
        sidecar = msgspec.json.decode(path.read_bytes(), type=schema)
    except (OSError, ValueError, msgspec.DecodeError):
        return None
    return sidecar if sidecar.source_fingerprint == fingerprint else None


def format_source(path: Path, bids_dir: Path) -> str:
    """Return an input's path for a sidecar.

    Returns
    -------
    text
        Relative to `bids_dir`, or else the file name alone.
    """
    return path.relative_to(bids_dir).as_posix() if path.is_relative_to(bids_dir) else path.name


class ScanFiles:
    """The output files of one registered scan."""

    def __init__(self, registration: Registration, bids_dir: Path, output_dir: Path) -> None:
        self.registration = registration
        self.participant_id = f"sub-{registration.subject}"
        self._bids_dir = bids_dir
        self._prefix = get_scan_prefix(output_dir, registration.subject, registration.variables)

    def get_path(
        self, kind: str, nonlinear_only: bool = False, label: str = "GM", template: str = ""
    ) -> Path:
        """Return a map's path. `template` is the fingerprint of a momentum's template."""
        desc = f"{kind}Nonlinear" if nonlinear_only and kind in HEAD_SIZE_KINDS else kind
        ending = (
            f"label-{label}_desc-{desc}_probseg" if kind in TISSUE_KINDS else f"desc-{desc}_morph"
        )
        entity = f"template-{template}_" if template else ""
        return Path(f"{self._prefix}_{entity}{ending}.nii.gz")

    @cached_property
    def key(self) -> str:
        """The fingerprint of the sources' content and the program version."""
        checksums = [ImageFile.open(path).compute_checksum() for path in self.registration.sources]
        return compute_fingerprint(checksums, __version__)

    def is_current(self, image: Path) -> bool:
        """Return whether `image` exists and was computed from the present sources."""
        return (
            image.is_file()
            and read_sidecar(_get_sidecar_path(image), ImageSidecar, self.key) is not None
        )

    def write(self, path: Path, kind: str, values: Floats, grid: VolumeSpace) -> None:
        """Write `values` to `path` as a NIfTI image, with a sidecar that records its sources."""
        # Delete the sidecar first, or a crash could leave the old fingerprint on a new image.
        _get_sidecar_path(path).unlink(missing_ok=True)
        sources = [format_source(source, self._bids_dir) for source in self.registration.sources]
        description = DESCRIPTIONS[kind]
        if "Nonlinear" in path.name:
            description += " Head size is divided out."
        reference = f"The template that {self.registration.tool} registered to"
        sidecar = ImageSidecar(description, sources, reference, self.key)
        image = grid.to_image(np.asarray(values, np.float32))
        write_image(path, image, **msgspec.to_builtins(sidecar))

    def read_modulated(self) -> tuple[Floats, Floats]:
        """Return the Jacobian, shape (size,), and modulated gray and white matter, (2, size)."""
        paths = [self.get_path("modulated", label=label) for label in ("GM", "WM")]
        jacobian = ImageFile.open(self.get_path("jacobian")).read()[0]
        return jacobian, np.array([ImageFile.open(path).read()[0] for path in paths])

    def get_or_compute(self, name: str, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Return the measures cached under `name`, or compute and cache them."""
        path = Path(f"{self._prefix}_desc-{name}_morph.json")
        sidecar = read_sidecar(path, MeasuresSidecar, self.key)
        if sidecar is None:
            sidecar = MeasuresSidecar(self.key, compute())
            write_json(path, msgspec.to_builtins(sidecar))
        return sidecar.figures


def _get_sidecar_path(image: Path) -> Path:
    return image.with_name(image.name.replace(".nii.gz", ".json"))
