"""The registry of fold transformers, and the saved state of fitted ones.

To add one, subclass `base.ColumnTransformer` in a new module and list it in `TRANSFORMERS`.
`--harmonize NAME` then selects it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import fields

import numpy as np

from bids_wrapi.confounds.base import ColumnTransformer, FoldTransformer
from bids_wrapi.confounds.combat import ComBat
from bids_wrapi.confounds.covariates import ConfoundRegression, SiteCentering
from bids_wrapi.confounds.standardization import Standardization
from bids_wrapi.errors import UsageError, format_list

# Column-level steps run in this order, and then the one joint regression on the kernels.
TRANSFORMERS: dict[str, type[FoldTransformer]] = {
    transformer.name: transformer
    for transformer in (
        ConfoundRegression,
        SiteCentering,
        ComBat,
        Standardization,
    )
}


def list_column_transformers() -> list[type[ColumnTransformer]]:
    """List the registered transformers that have a column-level step.

    Returns
    -------
    list
        In the order in which they run.
    """
    return [kind for kind in TRANSFORMERS.values() if issubclass(kind, ColumnTransformer)]


def select_harmonizer(name: str) -> type[FoldTransformer] | None:
    """Return the transformer class that --harmonize names, or None for "none".

    Returns
    -------
    transformer
        None for "none". An unknown name raises UsageError.
    """
    choices = [key for key, kind in TRANSFORMERS.items() if kind.option == "harmonize"]
    if name not in ("none", *choices):
        raise UsageError(
            f"--harmonize {name} is not a fold transformer.\n"
            f"Choose from {format_list(['none', *choices])}."
        )
    return TRANSFORMERS.get(name)


def save_transformers(transformers: Sequence[ColumnTransformer]) -> dict[str, np.ndarray]:
    """Return the state of one feature's fitted transformers as named arrays; write no file.

    Returns
    -------
    arrays
        By each transformer's `state_names`. The last axis of every array is the columns.
    """
    return {
        name: getattr(transformer, field.name).astype(transformer.state_dtype)
        for transformer in transformers
        for name, field in zip(transformer.state_names, fields(transformer), strict=False)
    }


def load_transformers(arrays: Mapping[str, np.ndarray]) -> tuple[ColumnTransformer, ...]:
    """Restore one feature's fitted transformers.

    Parameters
    ----------
    arrays
        From `save_transformers`.

    Raises
    ------
    ValueError
        If an array belongs to no complete, registered transformer: skipping a step of the
        model would give wrong predictions.
    """
    kinds = [kind for kind in list_column_transformers() if arrays.keys() >= {*kind.state_names}]
    unused = set(arrays).difference(*(kind.state_names for kind in kinds))
    if unused:
        raise ValueError(f"no fold transformer is restored from {format_list(sorted(unused))}")
    return tuple(kind(*(arrays[key].astype(float) for key in kind.state_names)) for kind in kinds)
