"""bids_wrapi-compare --show: a listing of everything that a site's files hold."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bids_wrapi.analyses.consortium.inputs import is_validation_file
from bids_wrapi.derivatives import summary
from bids_wrapi.derivatives.consortium_schemas import ARRAY_DESCRIPTIONS, VALIDATION_FORMAT

# A longer list or mapping of plain values is shown by its size and first entries.
MAX_LISTED_COUNT = 12
N_EXAMPLES = 3
_KEY_DESCRIPTIONS = {
    "nw": "each region's mean absolute weight, for the real and each permuted fit",
    "n_features": "the number of elements in each region",
    "overlap_sketch": "hashes of pairs of subjects, which detect subjects shared with other sites",
    "in_maps": "the confound's effect on the weighted maps",
    "in_target": "the confound's effect on the target",
    "baseline": "the mean target",
    "spread": "the maps' root-mean-square distance from the regional means",
}


def describe_site_files(path: Path) -> str:
    """List every key and array of a file for the coordinator, and of the file beside it.

    The listing is generated from the files, so it includes what this version does not read.

    Parameters
    ----------
    path
        A summary or a validation file. It is validated first.
    """
    companion = None
    if is_validation_file(path):
        with VALIDATION_FORMAT.open_record(path):
            pass
    else:
        files = summary.read_site_files(path)
        if files.slopes or files.sketch:
            suffix = summary.ARRAYS_SUFFIX if files.slopes else summary.OVERLAP_SUFFIX
            companion = path.with_suffix(suffix)
    content = json.loads(path.read_bytes())
    lines = [_format_heading(path), *_describe_value("", content)]
    if companion is None:
        return "\n".join(lines) + "\n"
    lines += ["", _format_heading(companion)]
    if companion.suffix == summary.OVERLAP_SUFFIX:
        lines += _describe_value("", json.loads(companion.read_bytes()))
    else:
        arrays = summary.read_arrays(companion, content["sharing"]["arrays_sha256"])
        for key, values in arrays.items():
            text = ARRAY_DESCRIPTIONS.get(key.partition("-")[0], "unknown to this version")
            lines.append(f"  {_escape(key)}: {_format_shape(values.shape)} {values.dtype} ({text})")
    return "\n".join(lines) + "\n"


def _format_heading(path: Path) -> str:
    return f"{_escape(str(path))} ({path.stat().st_size:,} bytes)"


def _describe_value(key: str, value: Any) -> Iterator[str]:
    """Yield one line for each plain value, and for each list or large mapping of such values."""
    is_mapping = isinstance(value, dict)
    items = list(value.values()) if is_mapping else value if isinstance(value, list) else []
    has_mappings = any(isinstance(item, dict) for item in items)
    if is_mapping and (has_mappings or not all(name.isdigit() for name in value)):
        for name, item in value.items():
            yield from _describe_value(f"{key}.{name}" if key else name, item)
        return
    if has_mappings:
        for index, item in enumerate(items):
            yield from _describe_value(f"{key}[{index}]", item)
        return
    array = np.array(items, object)
    text = json.dumps(value)
    if array.size > MAX_LISTED_COUNT:
        examples = ", ".join(map(json.dumps, array.ravel()[:N_EXAMPLES]))
        text = f"{_format_shape(array.shape)} values: {examples}, ..."
    description = _KEY_DESCRIPTIONS.get(key.rpartition(".")[2])
    yield f"  {_escape(key)}: {text}" + (f" ({description})" if description else "")


def _format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape))


def _escape(text: str) -> str:
    """Escape control and non-ASCII characters, which a terminal might interpret or reject."""
    return json.dumps(text)[1:-1]
