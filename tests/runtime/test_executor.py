import threading

from bids_wrapi.runtime.executor import Executor


def test_map_yields_results_in_task_order():
    last_task_started = threading.Event()

    def run_task(index):
        if index == 0:
            assert last_task_started.wait(timeout=30)
        if index == 2:
            last_task_started.set()
        return index

    assert list(Executor(2).map(run_task, range(3))) == [0, 1, 2]


def test_map_bounds_pending_tasks():
    started = []
    results = Executor(2).map(started.append, range(1000))
    next(results)
    results.close()
    assert 1 <= len(started) <= 5
