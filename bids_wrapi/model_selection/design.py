"""The sample variables that resampling and fitting depend on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bids_wrapi.array_types import Bools, Floats, Ints
from bids_wrapi.confounds.base import ColumnTransformer, FoldTransformer
from bids_wrapi.confounds.basis import Confound
from bids_wrapi.confounds.registry import TRANSFORMERS
from bids_wrapi.confounds.regression import ConfoundRegressor
from bids_wrapi.confounds.variables import SampleVariables

# A site's effect is estimated from at least this many unrelated subjects.
MIN_SITE_GROUP_COUNT = 5


@dataclass(frozen=True)
class Design(SampleVariables):
    """The sample variables, with the selected fold transformers and the reference samples.

    Attributes
    ----------
    demographics
        Age and sex, NaN where unknown. They are only reported as baselines.
    is_reference : shape (n_samples,)
        Whether --reference selects the sample; None without that option.
    reference_classes
        The classes that --reference selects, if its variable is the target.
    is_within_subject_study
        Whether the groups are runs, as with --cv run.
    """

    demographics: tuple[Confound, ...] = ()
    is_reference: Bools | None = None
    reference_classes: tuple[int, ...] = ()
    is_within_subject_study: bool = False

    def take(self, rows: Ints) -> Self:
        """Select the samples at `rows`."""
        return replace(
            super().take(rows),
            demographics=tuple(demographic.take(rows) for demographic in self.demographics),
            is_reference=None if self.is_reference is None else self.is_reference[rows],
        )

    @property
    def permutation_units(self) -> Ints:
        """The codes within which conditions are permuted: subjects, or one subject's runs."""
        return self.groups if self.is_within_subject_study else self.subjects

    @property
    def unit_noun(self) -> str:
        """The singular name of `permutation_units`, for display only."""
        return "run" if self.is_within_subject_study else "subject"

    @property
    def transformers(self) -> list[type[FoldTransformer]]:
        """The fold transformers that apply to all features."""
        return [kind for kind in TRANSFORMERS.values() if kind.is_selected(self)]

    @property
    def transforms_columns(self) -> bool:
        """Whether one of `transformers` has a column-level step."""
        return any(issubclass(kind, ColumnTransformer) for kind in self.transformers)

    @property
    def removes_sites(self) -> bool:
        """Whether the folds regress out the sites' means."""
        return any(kind.removes_sites for kind in self.transformers)

    def is_new_site(self, n_train: int) -> Bools:
        """Return, for each test sample, whether its site has no training sample."""
        return ~np.isin(self.sites[n_train:], self.sites[:n_train])

    def has_site_correction(self, n_train: int) -> bool:
        """Return whether this fold's test outputs need `estimate_site_correction`.

        That holds for a classifier if sites are regressed out, and for test samples of a new site
        if sites are regressed out or there are reference samples.
        """
        if self.removes_sites and self.n_classes:
            return True
        corrects_new_sites = self.removes_sites or self.is_reference is not None
        return corrects_new_sites and bool(self.is_new_site(n_train).any())

    def find_reference_samples(self, targets: Floats) -> Bools:
        """Return the mask of each fit's reference samples, shape (n_fits, n_samples).

        Requires `is_reference`. With `reference_classes`, the mask is that of those classes in
        `targets`, so it is permuted with them.
        """
        assert self.is_reference is not None
        if self.reference_classes:
            return np.isin(targets, self.reference_classes)
        return np.broadcast_to(self.is_reference, targets.shape)

    def build_site_projection(self, n_train: int) -> tuple[Floats, Floats]:
        """Build the linear map from training values to site effects, adjusted for confounds.

        Returns
        -------
        projection : shape (n_train, n_training_sites)
            Training values times this are the sites' effects, relative to the training mean.
        membership : shape (n_training_sites, n_samples)
            Indicators; all 0 for a sample whose site has no training sample.
        """
        (*_, site), columns = self.build_regressors(n_train, with_sites=True)
        pseudoinverse = ConfoundRegressor(columns, n_train).pseudoinverse[-len(site.points) :]
        membership = 1.0 * (site.points[:, None] == self.sites)
        return (site.build_columns(site.points) @ pseudoinverse).T, membership

    def fit_confound_regressor(self, n_train: int) -> ConfoundRegressor | None:
        """Fit one regression on the confounds of all `transformers`; None if they have none."""
        confound_sets = [kind.list_confounds(self) for kind in self.transformers]
        if not any(confound_sets):
            return None
        return ConfoundRegressor(self.expand_confounds(confound_sets, n_train)[1], n_train)

    def residualize(self, values: Floats, n_train: int) -> Floats:
        """Return `values`, (..., n_samples), minus their training mean and confound effects."""
        regressor = self.fit_confound_regressor(n_train)
        if regressor is None:
            return values - values[..., :n_train].mean(axis=-1, keepdims=True)
        return regressor.residualize(values)
