from unittest.mock import Mock

import pytest

from bids_wrapi.runtime import checkpoints
from bids_wrapi.runtime.checkpoints import CheckpointStore
from bids_wrapi.runtime.executor import Executor


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "MIN_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(checkpoints, "MAX_CHECKPOINT_BYTES_PER_SECOND", float("inf"))
    return CheckpointStore(tmp_path)


@pytest.mark.parametrize("result", [None, [1, 2]])
def test_get_or_compute_computes_once_per_key(store, result):
    compute = Mock(return_value=result)
    assert [store.get_or_compute(key, compute) for key in [("a", 1), ("a", 2), ("a", 1)]] == [
        result
    ] * 3
    assert compute.call_count == 2


@pytest.mark.parametrize("n_bytes", [0, 2, -1])
def test_get_or_compute_recomputes_truncated_checkpoint(store, n_bytes):
    store.get_or_compute(("key",), lambda: "old")
    (path,) = store.directory.iterdir()
    path.write_bytes(path.read_bytes()[:n_bytes])
    assert store.get_or_compute(("key",), lambda: "new") == "new"


@pytest.mark.parametrize(
    ("name", "limit"), [("MIN_CHECKPOINT_SECONDS", 1e6), ("MAX_CHECKPOINT_BYTES_PER_SECOND", 0)]
)
def test_get_or_compute_does_not_save_cheap_result(store, monkeypatch, name, limit):
    monkeypatch.setattr(checkpoints, name, limit)
    assert store.get_or_compute(("key",), lambda: 1) == 1
    assert not list(store.directory.iterdir())


def test_get_or_compute_final_replaces_other_checkpoints_and_is_keyed_by_final_state(store):
    store.get_or_compute(("task",), lambda: 1)
    assert (
        store.get_or_compute_final(Mock(side_effect=["before", "after"]), lambda: "first")
        == "first"
    )
    assert len(list(store.directory.iterdir())) == 1
    assert store.get_or_compute_final(lambda: "after", lambda: "second") == "first"
    assert store.get_or_compute_final(lambda: "changed", lambda: "third") == "third"


def test_map_checkpointed_resumes_after_failed_task(store):
    executor = Executor(1, store)
    with pytest.raises(RuntimeError):
        list(executor.map_checkpointed(Mock(side_effect=["a", RuntimeError]), range(3), ("step",)))
    assert list(executor.map_checkpointed(str, range(3), ("step",))) == ["a", "1", "2"]


def test_map_checkpointed_identifies_tasks_by_key_and_not_by_label(store):
    executor = Executor(1, store)
    assert list(executor.map_checkpointed(str, [1], ("fit", "A"), "Fitting")) == ["1"]
    assert list(executor.map_checkpointed(str, [2], ("fit", "A"), "Reworded")) == ["1"]
    assert list(executor.map_checkpointed(str, [2], ("fit", "B"), "Fitting")) == ["2"]
