"""Core counts under a memory limit, and the collection of the errors of tasks."""

import pytest

from bids_wrapi.config import Settings
from bids_wrapi.errors import CannotWriteError, DataError, UsageError
from bids_wrapi.runtime.executor import Executor
from bids_wrapi.runtime.resources import MemoryEstimate, create_executor, map_collecting_errors

MEMORY = MemoryEstimate(shared_mb=500, per_core_mb=100)


@pytest.mark.parametrize(("limit_mb", "expected"), [(600, 1), (799, 2), (800, 3), (9000, 4)])
def test_create_executor_limits_cores_by_memory(limit_mb, expected):
    assert create_executor(Settings(nprocs=4, mem=limit_mb), MEMORY).count == expected


def test_create_executor_rejects_limit_below_one_core():
    with pytest.raises(UsageError, match="about 600 MB on one core, but --mem is 599 MB"):
        create_executor(Settings(nprocs=4, mem=599), MEMORY)


@pytest.mark.parametrize(
    ("error_class", "expected"), [(DataError, ["odd 1", "odd 3"]), (CannotWriteError, ["odd 1"])]
)
def test_map_collecting_errors_continues_unless_writing_fails(error_class, expected):
    def validate_even(number):
        if number % 2:
            raise error_class(f"odd {number}")

    with pytest.raises(error_class) as raised:
        map_collecting_errors(validate_even, range(4), Executor(), "")

    assert list(map(str, raised.value.parts or [raised.value])) == expected
