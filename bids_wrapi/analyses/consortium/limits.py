"""The conditions under which a site's results may leave it."""

import numpy as np
import pandas as pd

from bids_wrapi.errors import DataError
from bids_wrapi.model_selection.design import Design
from bids_wrapi.stats.slopes import SlopeEstimator, build_slope_estimators

# A summary of fewer subjects, in total or in one class, could disclose individual data.
MIN_SHARED_SUBJECT_COUNT = 10
MIN_SHARED_CLASS_SIZE = 5
# The limits for slopes and maps, in unrelated subjects or families.
MIN_SLOPE_GROUP_COUNT = 20
MIN_SLOPE_CLASS_SIZE = 10
MIN_SLOPE_DOF = 10
MAX_SLOPE_GROUP_COUNT = 5000
# One group's fraction of a slope's squared coefficients. Above it, the slope map resembles its map.
MAX_GROUP_INFLUENCE = 0.5


def can_share_summary(design: Design) -> bool:
    """Return whether there are enough subjects, in total and per class, to share scores.

    Parameters
    ----------
    design
        Of the samples that were scored.
    """
    class_sizes = pd.Series(design.subjects).groupby(design.target).nunique()
    has_rare_class = design.n_classes and class_sizes.min() < MIN_SHARED_CLASS_SIZE
    return len(set(design.subjects)) >= MIN_SHARED_SUBJECT_COUNT and not has_rare_class


def build_estimators(design: Design) -> list[SlopeEstimator]:
    """Build the estimators of the target's slopes within sites and beside the confounds.

    Returns
    -------
    estimators
        One for each output; empty if the sites and confounds determine the target.
    """
    nuisance = design.fit_nuisance_regressor().nuisance
    return build_slope_estimators(design.target, design.n_classes, nuisance, design.groups)


def validate_sharing(design: Design, share: str) -> None:
    """Raise DataError if --share asks for slopes that may not be shared.

    Parameters
    ----------
    design
        Of all samples.
    share
        The value of --share.
    """
    error = None if share == "summary" else find_slope_sharing_error(design)
    if error:
        raise DataError(
            f"--share {share} is refused: {error}.\n"
            "Use --share summary, or change the subjects or --confounds."
        )


def find_slope_sharing_error(design: Design) -> str | None:
    """Return why these samples' slopes may not be shared, or None if they may.

    Parameters
    ----------
    design
        Of one model's samples.
    """
    count = len(set(design.groups))
    if not MIN_SLOPE_GROUP_COUNT <= count <= MAX_SLOPE_GROUP_COUNT:
        return (
            f"there are {count:,} unrelated subjects, and {MIN_SLOPE_GROUP_COUNT} to "
            f"{MAX_SLOPE_GROUP_COUNT:,} are required"
        )
    class_sizes = [len(set(design.groups[design.target == k])) for k in range(design.n_classes)]
    if class_sizes and min(class_sizes) < MIN_SLOPE_CLASS_SIZE:
        return (
            f"a class has {min(class_sizes)} unrelated subjects, and {MIN_SLOPE_CLASS_SIZE} are "
            "required"
        )
    estimators = build_estimators(design)
    if not estimators:
        return "the sites and confounds determine the target"
    dof = min(estimator.dof for estimator in estimators)
    if dof < MIN_SLOPE_DOF:
        return f"the confounds leave {dof} degrees of freedom, and {MIN_SLOPE_DOF} are required"
    influence = max(np.max(item.weights**2) / np.sum(item.weights**2) for item in estimators)
    if influence > MAX_GROUP_INFLUENCE:
        return (
            f"one subject has {influence:.0%} of the target's variance, and at most "
            f"{MAX_GROUP_INFLUENCE:.0%} is allowed"
        )
    return None
