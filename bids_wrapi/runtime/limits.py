"""The CPU and memory limits of this job, which may be far below the node's capacity."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def get_cpu_limit() -> int:
    """Get the number of CPUs that this process may use.

    Returns
    -------
    int
        The minimum of the CPU affinity, the cgroup quota and SLURM_CPUS_PER_TASK.
    """
    from joblib import cpu_count  # respects CPU affinity and cgroup quotas

    return min(cpu_count(), _get_slurm_value("SLURM_CPUS_PER_TASK") or cpu_count())


def get_memory_limit_mb(root: Path = Path("/")) -> int | None:
    """Get the memory that this process may use, in MiB.

    Parameters
    ----------
    root
        The directory that contains `proc` and `sys`.

    Returns
    -------
    int or None
        The minimum of the cgroup limits, the Slurm allocation and the physical memory; None if
        all are unknown.
    """
    cpu_count = _get_slurm_value("SLURM_CPUS_ON_NODE") or get_cpu_limit()
    limits = [
        *(size // 2**20 for size in _read_cgroup_limits(root)),
        _get_slurm_value("SLURM_MEM_PER_NODE"),
        _get_slurm_value("SLURM_MEM_PER_CPU") * cpu_count,
    ]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2**20)
    return min(filter(None, limits), default=None)


def _get_slurm_value(name: str) -> int:
    """Return an integer environment variable, or 0 if it is unset or not an integer."""
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _read_cgroup_limits(root: Path) -> Iterator[int]:
    """Yield the memory limits in bytes of this process's cgroup (v1 or v2) and its ancestors."""
    cgroup_file = root / "proc/self/cgroup"
    for line in cgroup_file.read_text().splitlines() if cgroup_file.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            cgroup = Path(group.lstrip("/"))
            for directory in (cgroup, *cgroup.parents):
                with suppress(OSError, ValueError):  # the file is missing or contains "max"
                    yield int((root / "sys/fs/cgroup" / controllers / directory / name).read_text())
