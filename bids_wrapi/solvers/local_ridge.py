"""Cross-validated ridge regression in many small sets of columns, without refitting.

Let X and y be the maps and a target less their regression on the intercept and the confounds, and
M the projector that removes those. Ridge regression with them as unpenalized covariates is linear
in y, so one factorization for each column set serves all permutations. Holding out the samples u
equals adding their indicators to the covariates, so it serves all folds too:

    held-out residual maps and target     Z = pinv(M[u, u]) X[u],  r = pinv(M[u, u]) y[u]
    output, in feature space              Z inv(X'X - X[u]'Z + penalty I) (X'y - Z'y[u])
    output, in sample space               r - pinv(A[u, u]) A[u] y
                                          with A = M inv(XX' / penalty + I) M

The output is the maps' contribution alone, and does not depend on y[u].
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bids_wrapi.array_types import Floats, Ints
from bids_wrapi.linalg.cholesky import factorize_cholesky, invert_lower
from bids_wrapi.runtime.jit import compile_with_numba

# An eigenvalue of M[u, u] below this is a covariate that only the held-out samples have.
MIN_EIGENVALUE = 1e-8


class _FoldBatch(NamedTuple):
    """Folds with equal sizes.

    Attributes
    ----------
    excluded : shape (n_folds, n_excluded)
        The samples outside each training set. The first `n_test` are its test samples.
    n_test
    pseudoinverse, null_projector : shape (n_folds, n_excluded, n_excluded)
        Of M[u, u].
    """

    excluded: Ints
    n_test: int
    pseudoinverse: Floats
    null_projector: Floats

    @property
    def test(self) -> Ints:
        """The test samples, shape (n_folds, n_test)."""
        return self.excluded[:, : self.n_test]


class LocalRidge:
    """Held-out outputs of ridge models that share their folds, covariates and targets.

    A model's penalty is the mean diagonal of its residualized kernel, as for the SVM with C = 1.

    Parameters
    ----------
    folds
        Pairs of training and test indices. The test sets partition the samples.
    nuisance : shape (n_samples, rank)
        An orthonormal basis of the centered confounds.
    targets : shape (n_samples, n_targets)
    """

    def __init__(
        self, folds: Sequence[tuple[Ints, Ints]], nuisance: Floats, targets: Floats
    ) -> None:
        n_samples = len(targets)
        self._basis = np.column_stack([np.full(n_samples, n_samples**-0.5), nuisance])
        self._batches = _batch_folds(folds, self._basis)
        residuals = self.residualize(targets)
        # Scaled to about 1, since the units could take products out of float32's range.
        self.target_scale = float(np.abs(residuals).max()) or 1.0
        self._targets = np.ascontiguousarray(residuals / self.target_scale, np.float32)

    def residualize(self, values: Floats) -> Floats:
        """Remove the covariates from `values`, shape (n_samples, n_columns), over all samples."""
        return values - self._basis @ (self._basis.T @ values)

    def compute_held_out_targets(self) -> Floats:
        """Return the targets less the covariates' prediction from their fold's training samples.

        The shape is (n_samples, n_targets), and the unit is `target_scale`.
        """
        residuals = np.empty(self._targets.shape)
        for batch in self._batches:
            operator = batch.pseudoinverse[:, : batch.n_test]
            residuals[batch.test] = operator @ self._targets[batch.excluded]
        return residuals

    def predict(self, maps: Floats) -> Floats:
        """Cross-validate one model for each column set and target, by the cheaper formula.

        Parameters
        ----------
        maps : shape (n_sets, n_columns, n_samples)
            The result of `residualize`. Smaller sets are padded with zeros.

        Returns
        -------
        outputs : shape (n_sets, n_samples, n_targets)
            In units of `target_scale`. They are 0 for a set of zeros.
        """
        _, n_columns, n_samples = maps.shape
        penalties = np.einsum("ijk,ijk->i", maps, maps) / n_samples
        scaled = maps / np.sqrt(np.where(penalties > 0, penalties, np.inf))[:, None, None]
        if self.count_sample_space_flops(n_columns) <= self.count_feature_space_flops(n_columns):
            outputs = self.predict_in_sample_space(scaled)
        else:
            outputs = self.predict_in_feature_space(scaled)
        outputs[penalties == 0] = 0  # rounding errors would depend on the held-out targets
        return outputs

    def count_sample_space_flops(self, n_columns: int) -> float:
        """Count one column set's operations in `predict_in_sample_space`, in float64 units."""
        n_samples, n_targets = self._targets.shape
        return n_samples**2 * (2.0 * n_columns + 4 * n_samples + n_targets)

    def count_feature_space_flops(self, n_columns: int) -> float:
        """Count one column set's operations in `predict_in_feature_space`, in float64 units."""
        n_samples, n_targets = self._targets.shape
        flops = 0.0
        for batch in self._batches:
            n_folds, n_excluded = batch.excluded.shape
            # The elementwise steps on each fold's right-hand sides are slower than products.
            flops += n_folds * n_columns * (4 * n_columns**2 + 2 * n_excluded**2 + 20 * n_targets)
        return flops + n_samples * n_columns * (6 * n_columns + 6 * n_targets)

    def predict_in_sample_space(self, maps: Floats) -> Floats:
        """Compute `predict` for a penalty of 1, from one n_samples-square inverse for each set."""
        covariate_projector = self._basis @ self._basis.T
        precision = _invert_plus_identity(maps.mT @ maps)
        precision -= covariate_projector
        residual_projector = np.eye(maps.shape[2]) - covariate_projector
        smoother = np.empty(precision.shape, np.float32)
        for batch in self._batches:
            excluded = batch.excluded
            blocks = precision[:, excluded[:, :, None], excluded[:, None]] + batch.null_projector
            errors = np.linalg.inv(blocks)[:, :, : batch.n_test] @ precision[:, excluded]
            residuals = batch.pseudoinverse[:, : batch.n_test] @ residual_projector[excluded]
            smoother[:, batch.test] = residuals - errors
        return smoother @ self._targets

    def predict_in_feature_space(self, maps: Floats) -> Floats:
        """Compute `predict` for a penalty of 1, from an n_columns-square inverse for each fold."""
        gram = maps @ maps.mT
        # The downdates cancel much of the products, which therefore need float64.
        targets = self._targets.astype(float)
        products = maps @ targets
        outputs = np.empty((len(maps), *self._targets.shape), np.float32)
        for batch in self._batches:
            for excluded, pseudoinverse in zip(batch.excluded, batch.pseudoinverse, strict=True):
                excluded_maps = maps[:, :, excluded]
                residual_maps = excluded_maps @ pseudoinverse
                inverse = _invert_plus_identity(gram - residual_maps @ excluded_maps.mT)
                operator = residual_maps.mT[:, : batch.n_test] @ inverse
                downdate = residual_maps @ targets[excluded]
                outputs[:, excluded[: batch.n_test]] = operator @ (products - downdate)
        return outputs


def _batch_folds(folds: Sequence[tuple[Ints, Ints]], basis: Floats) -> list[_FoldBatch]:
    """Group the folds by size, and decompose each one's block of M = I - basis basis'."""
    by_size = defaultdict(list)
    for train, test in folds:
        # Relatives of a held-out site's subjects are in neither set.
        unused = np.setdiff1d(np.arange(len(basis)), np.concatenate([train, test]))
        by_size[len(test), len(unused)].append(np.concatenate([test, unused]))
    batches = []
    for (n_test, _), indices in by_size.items():
        excluded = np.array(indices)
        rows = basis[excluded]
        values, vectors = np.linalg.eigh(np.eye(excluded.shape[1]) - rows @ rows.mT)
        is_null = values[:, None] < MIN_EIGENVALUE
        pseudoinverse = (vectors / np.where(is_null, np.inf, values[:, None])) @ vectors.mT
        null_projector = (vectors * is_null) @ vectors.mT
        batches.append(_FoldBatch(excluded, n_test, pseudoinverse, null_projector))
    return batches


def _invert_plus_identity(matrices: Floats) -> Floats:
    """Return inv(matrix + I) of positive semi-definite matrices, (n_sets, n, n)."""
    factors = matrices + np.eye(matrices.shape[1])
    _invert_cholesky_factors(factors)
    return factors.mT @ factors


@compile_with_numba
def _invert_cholesky_factors(matrices: Floats) -> None:
    """Overwrite each positive definite matrix with the inverse of its Cholesky factor."""
    for index in range(len(matrices)):
        matrix = matrices[index]
        factorize_cholesky(matrix)
        inverse = invert_lower(matrix)
        for row in range(len(matrix)):
            for column in range(len(matrix)):
                matrix[row, column] = inverse[row, column]
