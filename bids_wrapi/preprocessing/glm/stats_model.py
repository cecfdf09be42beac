"""The run-level node of a BIDS Stats Models file."""

from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import msgspec

from bids_wrapi.dataset.inheritance import read_json_object
from bids_wrapi.errors import DataError, format_list
from bids_wrapi.io.naming import compute_fingerprint
from bids_wrapi.preprocessing.glm.contrasts import Contrasts

# nilearn's names.
HRF_MODELS = tuple(
    base + terms
    for base in ("spm", "glover")
    for terms in ("", " + derivative", " + derivative + dispersion")
)
TRANSFORMER = "pybids-transforms-v1"


class _Hrf(msgspec.Struct, rename="pascal"):
    variables: list[str]
    model: str


class _Options(msgspec.Struct, rename="pascal"):
    high_pass_filter_cutoff_hz: Annotated[float, msgspec.Meta(ge=0)] | None = None
    low_pass_filter_cutoff_hz: float | None = None
    replace_variables: dict[str, Any] | None = None
    aggregate: str | None = None
    mask: Any = None


class _Model(msgspec.Struct, rename="pascal"):
    x: list[str | int]
    type: str = "glm"
    formula: str | None = None
    hrf: _Hrf | None = msgspec.field(name="HRF", default=None)
    options: _Options = msgspec.field(default_factory=_Options)
    software: Any = None


class _Transformations(msgspec.Struct, rename="pascal"):
    transformer: str = TRANSFORMER
    instructions: list[dict[str, Any]] = []


class _Contrast(msgspec.Struct, rename="pascal"):
    name: str
    condition_list: list[str]
    weights: list[float | str | list[float | str]]
    test: str = "t"


class _DummyContrasts(msgspec.Struct, rename="pascal"):
    contrasts: list[str] | None = None


class _Node(msgspec.Struct, rename="pascal"):
    model: _Model
    transformations: _Transformations = msgspec.field(default_factory=_Transformations)
    contrasts: list[_Contrast] = []
    dummy_contrasts: _DummyContrasts | None = None


@dataclass(frozen=True)
class StatsModel:
    """What a BIDS Stats Models file specifies for one run.

    Attributes
    ----------
    path, fingerprint
        The file, and a hash of its run-level node.
    filters
        Its `Input`: the accepted values of entities.
    instructions
        The transformations, as written.
    columns
        `Model.X` without the intercept. Names may have wildcards.
    convolved, hrf
        `Model.HRF`: the names to convolve, and one of `HRF_MODELS`.
    high_pass
        The cutoff in Hz, or None.
    contrasts
        Those with one row of weights.
    dummy_contrasts
        Patterns of the event variables that each get a map.
    notes
        On the parts of the node that are ignored.
    """

    path: Path
    fingerprint: str
    filters: dict[str, Any]
    instructions: list[dict[str, Any]]
    columns: list[str]
    convolved: list[str]
    hrf: str
    high_pass: float | None
    contrasts: Contrasts
    dummy_contrasts: list[str]
    notes: list[str]


def read_stats_model(path: Path) -> StatsModel:
    """Read the only node whose `Level` is `Run`.

    Raises
    ------
    DataError
        If the node is invalid, or needs something that would change the maps and is not supported.
    """
    content = read_json_object(path)
    try:
        nodes = msgspec.convert(content.get("Nodes", []), list[dict[str, Any]])
        run_nodes = [node for node in nodes if str(node.get("Level")).casefold() == "run"]
        if len(run_nodes) != 1:
            raise ValueError(f"it has {len(run_nodes)} Nodes with the Level Run, and needs 1")
        node = msgspec.convert(run_nodes[0], _Node)
        _validate_supported(node)
        filters = msgspec.convert(content.get("Input", {}), dict[str, Any])
        hrf = node.model.hrf or _Hrf([], "spm")
        hrf_name = normalize_hrf_name(hrf.model)
        contrasts = _convert_contrasts(node.contrasts)
    except (ValueError, ZeroDivisionError, msgspec.ValidationError) as error:
        raise DataError(
            f"Cannot use the BIDS Stats Model {path}: {error}.\nCorrect its run-level node."
        ) from error

    dummy_contrasts = [] if contrasts else ["*"]
    if node.dummy_contrasts:
        dummy_contrasts = node.dummy_contrasts.contrasts or ["*"]
    ignored = [f"the F contrast {c.name}" for c in node.contrasts if c.name not in contrasts]
    ignored += ["Software"] if node.model.software else []
    ignored += ["Options.Mask"] if node.model.options.mask else []
    return StatsModel(
        path=path,
        fingerprint=compute_fingerprint(msgspec.json.encode(run_nodes[0], order="sorted")),
        filters=filters,
        instructions=node.transformations.instructions,
        columns=[str(name) for name in node.model.x if str(name) not in ("1", "intercept")],
        convolved=hrf.variables,
        hrf=hrf_name,
        high_pass=node.model.options.high_pass_filter_cutoff_hz,
        contrasts=contrasts,
        dummy_contrasts=dummy_contrasts,
        notes=[f"In {path.name}, these are ignored: {format_list(ignored)}."] if ignored else [],
    )


def normalize_hrf_name(name: str) -> str:
    """Return the entry of `HRF_MODELS` that `name` spells, or raise ValueError.

    Parameters
    ----------
    name
        In any letter case, with or without spaces around `+`.
    """
    normalized = " + ".join(part.strip() for part in name.lower().split("+"))
    if normalized not in HRF_MODELS:
        raise ValueError(f"the HRF '{name}' is not one of {format_list(HRF_MODELS)}")
    return normalized


def _validate_supported(node: _Node) -> None:
    options = node.model.options
    transformations = node.transformations
    is_other_transformer = transformations.transformer != TRANSFORMER
    unsupported = {
        f"the Type {node.model.type}": node.model.type.casefold() != "glm",
        "Formula": node.model.formula,
        "LowPassFilterCutoffHz": options.low_pass_filter_cutoff_hz,
        "ReplaceVariables": options.replace_variables,
        "Aggregate": options.aggregate not in (None, "none"),
        f"a Transformer other than {TRANSFORMER}": (
            is_other_transformer and transformations.instructions
        ),
    }
    for name, is_used in unsupported.items():
        if is_used:
            raise ValueError(f"{name} is not supported")


def _convert_contrasts(entries: list[_Contrast]) -> Contrasts:
    """Return the contrasts that are not F tests. A weight may be a fraction in a string."""
    contrasts: Contrasts = {}
    for entry in entries:
        if entry.test.casefold() == "f":
            continue
        if len(entry.weights) != len(entry.condition_list):
            raise ValueError(f"the contrast {entry.name} needs one weight for each condition")
        weights = [float(Fraction(str(weight))) for weight in entry.weights]
        if entry.name in contrasts or not any(weights):
            raise ValueError(f"the contrast {entry.name} is repeated, or its weights are all 0")
        pairs = zip(entry.condition_list, weights, strict=True)
        contrasts[entry.name] = {name: weight for name, weight in pairs if weight}
    return contrasts
