"""Conversion of the samples table to the numeric design that resampling and fitting read."""

from itertools import starmap

import numpy as np
import pandas as pd

from bids_wrapi.config import Settings
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.dataset.index import normalize_variable_name
from bids_wrapi.dataset.join import PARTICIPANT_ID
from bids_wrapi.dataset.samples import Samples
from bids_wrapi.model_selection.design import Design


def build_design(samples: Samples, settings: Settings) -> Design:
    """Build a `Design` by encoding the samples' variables; categories are indexed in sorted order.

    Parameters
    ----------
    settings
        With the site resolved. Without a site variable, all samples have site 0.
    """
    sites = samples.table[normalize_variable_name(settings.site)] if settings.site else []
    return Design(
        target=samples.target,
        n_classes=len(samples.classes),
        subjects=samples.encode_variable(PARTICIPANT_ID),
        groups=samples.groups,
        sites=samples.encode_variable(settings.site),
        confounds=tuple(starmap(_encode_variable, samples.confounds.items())),
        demographics=tuple(starmap(_encode_variable, samples.demographics.items())),
        harmonize=settings.harmonize,
        site_names=tuple(sorted(set(sites))),
        is_reference=samples.is_reference,
        reference_classes=_find_reference_classes(samples, settings),
        is_within_subject_study=settings.cv == "run",
    )


def _encode_variable(name: str, values: pd.Series) -> Confound:
    """Convert a column to a `Confound`: floats unchanged, and other values as category indices."""
    if values.dtype == float:
        return Confound(name, values.to_numpy())
    indices, levels = pd.factorize(values, sort=True)
    return Confound(name, np.where(indices < 0, np.nan, indices), tuple(levels))


def _find_reference_classes(samples: Samples, settings: Settings) -> tuple[int, ...]:
    """Return the classes that --reference selects; empty unless it selects entire classes."""
    if settings.reference is None or samples.is_reference is None:
        return ()
    target_name = normalize_variable_name(settings.target or "")
    if normalize_variable_name(settings.reference.variable) != target_name:
        return ()
    reference_targets = samples.target[samples.is_reference]
    selected = tuple(index for index in range(len(samples.classes)) if index in reference_targets)
    selects_entire_classes = (np.isin(samples.target, selected) == samples.is_reference).all()
    return selected if selects_entire_classes else ()
