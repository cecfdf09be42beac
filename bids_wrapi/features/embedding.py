"""The measures of --connectivity, which depend on a sample's whole correlation matrix.

Maps hold Fisher's z, and a sample's runs are averaged on that scale. With R the matrix of the
mask's nodes and C = (1 - SHRINKAGE) R + SHRINKAGE I, the columns are the upper triangle of::

    logm       log(C)
    tangent    log(W C W), where W = inv(sqrt(reference))    (Varoquaux et al. 2010)
    partial    Fisher's z of -P[i, j] / sqrt(P[i, i] P[j, j]), where P = inv(C)
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import numpy as np

from bids_wrapi.array_types import Bools, Floats, Ints
from bids_wrapi.linalg.cholesky import invert_with_ridge
from bids_wrapi.linalg.positive_definite import (
    complete_covariance,
    compute_kullback_mean,
    map_eigenvalues,
)
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.spaces.named import to_fisher_z

EMBEDDING_KINDS = ("logm", "tangent", "partial")
# A fixed value, since an estimated one would make the run's length a feature.
SHRINKAGE = 0.1
# Rounding, and averaging on the z scale, leave eigenvalues of R below 0. They are clipped here.
MIN_EIGENVALUE = -0.02
# Matrices are summed in batches of this size, so that the core count does not change the result.
BATCH_SIZE = 16
# The arrays of a saved model.
STATE_NAMES = ("embedding_kind", "embedding_mean", "embedding_reference")


@dataclass(frozen=True)
class Embedding:
    """A fitted map from Fisher's z of all edges between some nodes to the model's columns.

    Attributes
    ----------
    kind
        One of EMBEDDING_KINDS.
    mean : shape (n_nodes, n_nodes)
        The training samples' mean shrunk matrix, from which missing nodes are imputed.
    reference : shape (n_nodes, n_nodes)
        Their Kullback mean for `tangent`, and otherwise the identity.
    """

    kind: str
    mean: Floats
    reference: Floats

    @classmethod
    def fit(
        cls, kind: str, read_rows: Callable[[Ints], Floats], rows: Ints, executor: Executor
    ) -> Self:
        """Fit to the samples `rows`. `read_rows` returns their clipped z, (n_rows, n_edges)."""

        def sum_batch(batch: Ints) -> Floats:
            matrices = list(map(_to_shrunk_matrix, read_rows(batch)))
            total = np.sum(matrices, axis=0)
            if kind != "tangent":
                return total[None]
            return np.array([total, sum(invert_with_ridge(matrix, 0) for matrix in matrices)])

        means: Floats = sum(executor.map(sum_batch, split_rows(rows)), np.zeros(1)) / len(rows)
        reference = compute_kullback_mean(*means) if kind == "tangent" else np.eye(len(means[0]))
        return cls(kind, means[0], reference)

    @classmethod
    def from_kind(cls, kind: str, n_columns: int) -> Self:
        """Return `logm` or `partial` without training data. Missing nodes count as uncorrelated."""
        identity = np.eye(_count_nodes(n_columns))
        return cls(kind, identity, identity)

    @classmethod
    def restore(cls, arrays: Mapping[str, np.ndarray], n_columns: int) -> Self | None:
        """Return the embedding that `export_arrays` saved, or None; raise ValueError if invalid."""
        if not arrays.keys() & STATE_NAMES:
            return None
        kind, *matrices = (arrays.get(name, np.empty(0)) for name in STATE_NAMES)
        shape = (_count_nodes(n_columns),) * 2
        is_valid = all(matrix.shape == shape and np.isfinite(matrix).all() for matrix in matrices)
        if str(kind) not in EMBEDDING_KINDS or not is_valid:
            raise ValueError(f"its connectivity embedding '{kind}' is unknown or incomplete")
        return cls(str(kind), *matrices)

    def export_arrays(self) -> dict[str, np.ndarray]:
        """Return the state as arrays, by STATE_NAMES."""
        return dict(zip(STATE_NAMES, (np.array(self.kind), self.mean, self.reference), strict=True))

    @property
    def is_fitted_in_folds(self) -> bool:
        """Whether the columns depend on other samples. The feature store then holds Fisher's z."""
        return self.kind == "tangent"

    @cached_property
    def _whitener(self) -> Floats:
        return map_eigenvalues(self.reference, lambda values: values**-0.5)

    def transform(self, fisher_z: Floats) -> Floats:
        """Embed one result of `clip_eigenvalues`; both have shape (n_edges,)."""
        matrix = _to_shrunk_matrix(fisher_z)
        upper = _get_upper_mask(len(matrix))
        if self.kind == "partial":
            precision = invert_with_ridge(matrix, 0)
            return to_fisher_z(-_scale_to_unit_diagonal(precision)[upper])
        if self.kind == "tangent":
            matrix = self._whitener @ matrix @ self._whitener
        return map_eigenvalues(matrix, np.log)[upper]

    def prepare_row(self, fisher_z: Floats) -> Floats:
        """Convert a sample's mean z to its row of the feature store, shape (n_edges,)."""
        clipped = clip_eigenvalues(fisher_z)
        return clipped if self.is_fitted_in_folds else self.transform(clipped)

    def transform_new(self, maps: Sequence[tuple[Floats, Bools]], fill_values: Floats) -> Floats:
        """Embed a new sample, whose maps may lack nodes.

        Parameters
        ----------
        maps : pairs of shape (n_edges,)
            Each map's z, and where that is missing.
        fill_values : shape (n_edges,)
            The result for the edges that all maps lack.
        """
        completed = [self._impute_nodes(*pair) for pair in maps]
        columns = self.transform(clip_eigenvalues(np.mean(completed, axis=0)))
        return np.where(
            np.all([is_missing for _, is_missing in maps], axis=0), fill_values, columns
        )

    def _impute_nodes(self, fisher_z: Floats, is_missing: Bools) -> Floats:
        """Fill in missing edges, from their nodes' regression on the other nodes in `mean`."""
        if not is_missing.any():
            return fisher_z
        is_known = find_complete_nodes(_to_symmetric(is_missing, 0) > 0)
        shrunk = complete_covariance(_to_shrunk_matrix(fisher_z), is_known, self.mean)
        upper = _scale_to_unit_diagonal(shrunk)[_get_upper_mask(len(shrunk))]
        return to_fisher_z(upper / (1 - SHRINKAGE))


def split_rows(rows: Ints) -> list[Ints]:
    """Split sample indices into consecutive batches.

    Returns
    -------
    batches
        Of up to BATCH_SIZE indices each.
    """
    return [rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE)]


def find_complete_nodes(is_missing: Bools) -> Bools:
    """Drop the node with the most missing edges until none is missing, and return the others.

    Parameters
    ----------
    is_missing : shape (n_nodes, n_nodes)
        Symmetric, and False on the diagonal.
    """
    is_retained = np.ones(len(is_missing), bool)
    counts = is_missing.sum(axis=1)
    while counts.max() > 0:
        node = counts.argmax()
        is_retained[node] = False
        counts = (counts - is_missing[node]) * is_retained
    return is_retained


def clip_eigenvalues(fisher_z: Floats) -> Floats:
    """Raise a correlation matrix's eigenvalues to MIN_EIGENVALUE, and restore its unit diagonal.

    Parameters
    ----------
    fisher_z : shape (n_edges,)
        It is returned itself if no eigenvalue is lower.
    """
    matrix = _to_symmetric(np.tanh(fisher_z, dtype=float), 1)
    try:
        np.linalg.cholesky(matrix - MIN_EIGENVALUE * np.eye(len(matrix)))
    except np.linalg.LinAlgError:
        clipped = map_eigenvalues(matrix, lambda values: np.maximum(values, MIN_EIGENVALUE))
        return to_fisher_z(_scale_to_unit_diagonal(clipped)[_get_upper_mask(len(matrix))])
    return fisher_z


def _to_shrunk_matrix(fisher_z: Floats) -> Floats:
    return _to_symmetric((1 - SHRINKAGE) * np.tanh(fisher_z, dtype=float), 1)


def _to_symmetric(edges: np.ndarray, diagonal: float) -> Floats:
    matrix = np.zeros((_count_nodes(len(edges)),) * 2)
    matrix[_get_upper_mask(len(matrix))] = edges
    matrix = matrix + matrix.T
    np.fill_diagonal(matrix, diagonal)
    return matrix


def _scale_to_unit_diagonal(matrix: Floats) -> Floats:
    scales = matrix.diagonal() ** -0.5
    return matrix * scales * scales[:, None]


def _count_nodes(n_edges: int) -> int:
    return (1 + math.isqrt(1 + 8 * n_edges)) // 2


@lru_cache(maxsize=8)
def _get_upper_mask(n_nodes: int) -> Bools:
    """Return the mask of the upper triangle, which lists the edges row by row."""
    return np.triu(np.ones((n_nodes, n_nodes), bool), 1)
