"""Splits of the samples that keep every group (subject, family or run) together."""

from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Ints
from bids_wrapi.model_selection.design import Design
from bids_wrapi.stats.grouping import compute_group_means, encode_combinations


class Fold(NamedTuple):
    """The sample indices of one train/test split."""

    train: Ints
    test: Ints


def make_folds(design: Design, cv: str, rng: np.random.Generator) -> list[Fold]:
    """Split the samples into folds, so that no group is in both a training and its test set.

    The folds do not depend on the target, so all permutations share them.

    Parameters
    ----------
    design
        Only its groups and sites are used.
    cv
        `loso` or `run` (leave one group out), `site` (leave one site out) or `kfold:K` (stratified
        by site).
    rng
        Used only by `kfold:K`.

    Returns
    -------
    list of Fold
        Every sample is in exactly one test set.
    """
    groups = encode_combinations(design.groups)
    if cv in ("loso", "run"):
        fold_codes = groups
    elif cv == "site":
        fold_codes = design.sites
    else:
        group_sites = np.empty(groups.max() + 1, dtype=int)
        group_sites[groups] = design.sites
        fold_codes = _draw_stratified_ranks(rng, group_sites)[groups] % int(cv.split(":")[1])

    test_sets = [np.flatnonzero(fold_codes == code) for code in np.unique(fold_codes)]
    return [Fold(np.flatnonzero(~np.isin(groups, groups[test])), test) for test in test_sets]


def draw_even_splits(
    design: Design, strata: Ints, n_splits: int, rng: np.random.Generator, swapped: Ints | int = 0
) -> list[Ints]:
    """Draw random splits of the groups into two halves, stratified by `strata` and class.

    Parameters
    ----------
    strata : shape (n_samples,)
        Integer codes.
    swapped : shape (n_samples,)
        1 for a sample that goes to the side opposite its group's, and otherwise 0.

    Returns
    -------
    list of arrays
        Sample indices. Entries 2k and 2k + 1 are the two sides of split k, for k < `n_splits`.
    """
    groups = encode_combinations(design.groups)
    group_strata = compute_group_means(strata.astype(float), groups)
    class_strata = compute_group_means(design.target * bool(design.n_classes), groups)
    sides: list[Ints] = []
    for _ in range(n_splits):
        ranks = _draw_stratified_ranks(rng, class_strata, group_strata)
        in_first = (ranks[groups] + swapped) % 2 == 0
        sides += [np.flatnonzero(in_first), np.flatnonzero(~in_first)]
    return sides


def _draw_stratified_ranks(rng: np.random.Generator, *strata: np.ndarray) -> Ints:
    """Rank groups by stratum, and at random within a stratum.

    Parameters
    ----------
    rng
        Breaks the ties.
    *strata : shape (n_groups,)
        Sort keys; as in `numpy.lexsort`, the last is the primary one.

    Returns
    -------
    ranks : shape (n_groups,)
        From 0. `ranks % k` divides every stratum evenly into k parts.
    """
    return np.argsort(np.lexsort([rng.random(len(strata[0])), *strata]))
