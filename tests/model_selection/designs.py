"""A shorthand for small designs."""

import numpy as np

from bids_wrapi.model_selection.design import Design


def make_design(target, subjects, groups=None, sites=None, n_classes=0):
    subjects = np.array(subjects)
    groups = subjects if groups is None else np.array(groups)
    sites = 0 * subjects if sites is None else np.array(sites)
    return Design(np.array(target, float), n_classes, subjects, groups, sites)
