import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.connectivity import create_tangent_feature, simulate_fisher_z
from bids_wrapi.analyses.base import Analysis
from bids_wrapi.analyses.pipeline import run_analyses
from bids_wrapi.analyses.plan import make_plan
from bids_wrapi.analyses.weights import Weights
from bids_wrapi.config import Settings
from bids_wrapi.confounds.tangent import embed_fold
from bids_wrapi.features.embedding import Embedding
from bids_wrapi.features.store import FeatureStore
from bids_wrapi.model_selection.design import Design
from bids_wrapi.runtime.executor import Executor

ROWS = np.arange(24)
N_NODES = 8
FISHER_Z = simulate_fisher_z(np.random.default_rng(0), 25, N_NODES).astype(np.float32)
TARGET = 10 * FISHER_Z[ROWS, :3].sum(axis=1, dtype=float)


class HeldOut(Analysis):
    @classmethod
    def compute(cls, fit):
        record = cls()
        record.predictions = fit.held_out.predictions[0]
        return record


def fit_models(directory, fisher_z, target, harmonize="none", subgroups=None):
    design = Design(target, 0, ROWS, ROWS, ROWS % 2, harmonize=harmonize)
    settings = Settings(machine="ridge", cv="kfold:3", n_permutations=0)
    plan = make_plan(design, (), subgroups or {}, settings)
    feature = create_tangent_feature(fisher_z, N_NODES, plan, directory)
    return run_analyses(plan, [feature], Executor(), [HeldOut, Weights])


@pytest.mark.parametrize("harmonize", ["none", "combat"])
def test_tangent_fold_is_independent_of_held_out_matrices_and_targets(tmp_path, harmonize):
    (model,) = fit_models(tmp_path, FISHER_Z[ROWS], TARGET, harmonize)
    train, (changed, *others) = model.plan.folds[0]
    fisher_z = FISHER_Z[np.where(changed == ROWS, 24, ROWS)]
    target = np.where(np.isin(ROWS, train), TARGET, -TARGET)

    (altered,) = fit_models(tmp_path, fisher_z, target, harmonize)

    before, after = (item.get_analysis(HeldOut).predictions for item in (model, altered))
    assert_allclose(after[others], before[others], rtol=1e-9)
    assert np.abs(after - before)[[changed, *train]].min() > 1e-4


def test_tangent_subgroup_weights_apply_to_its_own_tangent_space(tmp_path):
    subgroups = {"a": ROWS[::2], "b": ROWS[1::2]}
    for model in fit_models(tmp_path, FISHER_Z[ROWS], TARGET, subgroups=subgroups):
        rows = model.plan.rows
        embedding = Embedding.fit("tangent", FISHER_Z.__getitem__, rows, Executor())
        embedded = np.array(list(map(embedding.transform, FISHER_Z[rows])))
        reducer = model.get_analysis(Weights).reducers["fc"]
        assert np.abs(reducer.outputs).max() > 0.1
        assert_allclose(reducer.outputs, reducer.weights @ embedded.T, atol=1e-5)  # float32


def test_embed_fold_spans_blocks_ignores_core_count_and_deletes_its_file(tmp_path):
    fisher_z = simulate_fisher_z(np.random.default_rng(0), 20, 66).astype(np.float32)
    source = FeatureStore.create(tmp_path / "store", 20, np.arange(fisher_z.shape[1]))
    source.write_rows(0, fisher_z)
    rows = np.arange(20)[::-1]
    embedding = Embedding.fit("tangent", fisher_z.__getitem__, rows[:18], Executor())
    expected = np.array(list(map(embedding.transform, fisher_z[rows])), np.float32)

    embedded = embed_fold(source, rows, 18, Executor(2)).read_rows(np.arange(20))

    assert len(source.block_starts) == 2
    assert (embedded == expected).all()
    assert list(tmp_path.iterdir()) == [source.path]
