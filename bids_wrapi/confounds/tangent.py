"""The tangent embedding of a fold. It needs whole rows, so it precedes the column transformers."""

import uuid
import weakref

import numpy as np

from bids_wrapi.array_types import Ints
from bids_wrapi.features.embedding import Embedding, split_rows
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.runtime.executor import Executor


def embed_fold(source: FeatureStore, rows: Ints, n_train: int, executor: Executor) -> FeatureStore:
    """Fit the tangent reference to a fold's training samples, and embed all its samples.

    Parameters
    ----------
    source
        Fisher's z of all samples.
    rows : shape (n_samples,)
        The indices in `source` of the `n_train` training samples, and then of the test samples.

    Returns
    -------
    store
        With one row for each of `rows`. Its file, beside that of `source`, is deleted when the
        store is garbage collected.
    """
    embedding = Embedding.fit("tangent", source.read_rows, rows[:n_train], executor)
    path = source.path.with_name(f"{source.path.name}-tangent-{uuid.uuid4().hex}")
    store = FeatureStore.create(path, len(rows), source.columns)
    weakref.finalize(store, path.unlink, missing_ok=True)

    def embed_batch(indices: Ints) -> None:
        embedded = list(map(embedding.transform, source.read_rows(rows[indices])))
        store.write_rows(int(indices[0]), np.array(embedded))

    list(executor.map(embed_batch, split_rows(np.arange(len(rows)))))
    return store
