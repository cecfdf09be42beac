import os

import pytest

from bids_wrapi.runtime.limits import get_cpu_limit, get_memory_limit_mb


@pytest.mark.parametrize(
    ("cgroup", "limits"),
    [
        ("0::/job/step", {"job/memory.max": 300 * 2**20, "job/step/memory.max": "max"}),
        ("4:cpu,memory:/elsewhere", {"cpu,memory/memory.limit_in_bytes": 300 * 2**20}),
    ],
)
def test_get_memory_limit_mb_reads_cgroup_or_its_ancestor(tmp_path, cgroup, limits):
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert get_memory_limit_mb(tmp_path) == 300


def test_get_cpu_limit_follows_cpu_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert get_cpu_limit() == 1
    finally:
        os.sched_setaffinity(0, cores)
