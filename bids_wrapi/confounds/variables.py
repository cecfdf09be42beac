"""The sample variables that fold transformers are fitted to."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.confounds.basis import (
    Confound,
    ConfoundBasis,
    build_confound_matrix,
    fit_confound_bases,
)
from bids_wrapi.confounds.regression import ConfoundRegressor


@dataclass(frozen=True)
class SampleVariables:
    """The target, confounds and grouping of some samples.

    In methods that take `n_train`, the first `n_train` samples are the training samples.

    Attributes
    ----------
    target : shape (n_samples,)
        The number to predict, or the index of the sample's class.
    n_classes
        0 for a numeric target.
    subjects, groups, sites : shape (n_samples,)
        Integer codes. A group is a family, or a subject who has none.
    confounds
    harmonize
        The value of --harmonize.
    site_names
        By site code.
    """

    target: Floats
    n_classes: int
    subjects: Ints
    groups: Ints
    sites: Ints
    confounds: tuple[Confound, ...] = ()
    harmonize: str = "none"
    site_names: tuple[str, ...] = ()

    def take(self, rows: Ints) -> Self:
        """Select the samples at `rows`."""
        return replace(
            self,
            target=self.target[rows],
            subjects=self.subjects[rows],
            groups=self.groups[rows],
            sites=self.sites[rows],
            confounds=tuple(confound.take(rows) for confound in self.confounds),
        )

    @property
    def has_sites(self) -> bool:
        """Whether there is more than one site."""
        return bool(np.ptp(self.sites))

    @property
    def site_confound(self) -> Confound:
        """The site as a categorical confound."""
        names = self.site_names or tuple(map(str, range(self.sites.max() + 1)))
        return Confound("site", self.sites.astype(float), names)

    def expand_confounds(
        self, confound_sets: Iterable[Sequence[Confound]], n_train: int
    ) -> tuple[list[ConfoundBasis], Floats]:
        """Fit bases to each set of confounds separately, on the training samples.

        Returns all bases, and their regressor columns for all samples, (n_samples, n_columns).
        """
        train, bases, values = np.arange(n_train), [], []
        for confounds in confound_sets:
            training_confounds = [confound.take(train) for confound in confounds]
            bases += fit_confound_bases(training_confounds, self.groups[train])
            values += [confound.values for confound in confounds]
        return bases, build_confound_matrix(bases, values, len(self.sites))

    def build_regressors(
        self, n_train: int, with_sites: bool
    ) -> tuple[list[ConfoundBasis], Floats]:
        """Return the bases and regressor columns of the confounds and, if `with_sites`, the site.

        The site comes last. See `expand_confounds` for the shapes.
        """
        site = [[self.site_confound]] if with_sites else []
        return self.expand_confounds([self.confounds, *site], n_train)

    def fit_nuisance_regressor(self) -> ConfoundRegressor:
        """Return the regression on sites and confounds over all samples: the tests' null model."""
        _, columns = self.build_regressors(len(self.sites), with_sites=True)
        return ConfoundRegressor(columns, len(self.sites))

    def encode(self, targets: Floats) -> Floats:
        """Convert targets (n_fits, n_samples) to shape (n_fits, n_outputs, n_samples).

        Class indices become one-vs-rest labels +1 and -1. Two classes have one output, in which
        class 0 is +1. Numeric targets are unchanged, with one output.
        """
        if not self.n_classes:
            return targets[:, None, :]
        outputs = np.arange(self.n_classes if self.n_classes > 2 else 1)
        return np.where(targets[:, None, :] == outputs[:, None], 1.0, -1.0)

    def encode_observed(self) -> Floats:
        """Apply `encode` to the observed `target`, giving shape (n_outputs, n_samples)."""
        return self.encode(self.target[None])[0]
