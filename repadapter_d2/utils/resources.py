"""The cores and the memory that this process may use, which in a job are not the machine's."""

import contextlib
import errno
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from .errors import UserError

PROC, CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
#: Caches leave this much free, for an adapting step or for saving and merging a ResNet-50.
RESERVED_BYTES = 1536 << 20
#: A cgroup's file with its limit, and the entries of memory.stat that cannot be reclaimed.
CGROUP_MEMORY_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}
#: Each ulimit, with its line in /proc/self/limits and what it bounds in /proc/self/status.
ULIMITS = {"ulimit -v": ("Max address space", "VmSize"), "ulimit -d": ("Max data size", "VmData")}
#: How PyTorch, oneDNN and Python word a RuntimeError when an allocation fails on a CPU.
ALLOCATION_FAILURES = (
    "can't allocate memory",
    "Cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "can't start new thread",
)


class MemoryLimit(NamedTuple):
    #: What sets it, for messages.
    name: str
    total: int
    free: int

    def __str__(self) -> str:
        return f"{self.name} allows {self.total >> 20} MB"


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    counts = [cores or 1]
    for group in _cgroups("cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            words = " ".join(_read(group / name) for name in names).split()
            if words and words[0].isdigit():  # No quota is "max" in version 2, and -1 in version 1.
                counts.append(math.ceil(int(words[0]) / int(words[1])))
    return min(counts)


def job_memory_limit() -> MemoryLimit | None:
    """Return the cgroup or ulimit that leaves the least memory free, if any is set."""
    limits = []
    for group in _cgroups("memory"):
        for file, entries in CGROUP_MEMORY_FILES.items():
            total = _read(group / file).strip()
            if total.isdigit() and int(total) < 2**62:  # Version 1 writes about 2**63 for none.
                used = sum(_number(group / "memory.stat", entry) for entry in entries)
                limits.append(MemoryLimit("the job's cgroup", int(total), int(total) - used))
    for name, (line, entry) in ULIMITS.items():
        if allowed := _number(PROC / "self/limits", line):
            used = _number(PROC / "self/status", entry) << 10
            limits.append(MemoryLimit(name, allowed, allowed - used))
    return min(limits, key=lambda limit: limit.free, default=None)


def spare_memory() -> int:
    """Return the bytes that caches may still take."""
    free = _number(PROC / "meminfo", "MemAvailable") << 10 or _half_of_the_memory()
    if limit := job_memory_limit():
        free = min(free, limit.free)
    return max(free - RESERVED_BYTES, 0)


@contextlib.contextmanager
def report_lack_of_memory() -> Iterator[None]:
    """Turn an error that a failed allocation led to, however far back, into one that says so."""
    try:
        yield
    except Exception as error:
        if not _is_lack_of_memory(error):
            raise
        limit = job_memory_limit()
        raise UserError(
            f"The process ran out of memory{f': {limit}' if limit else ''}. Give it more, or lower "
            "--image-size or --batch-size."
        ) from None


def _is_lack_of_memory(error: BaseException | None) -> bool:
    if error is None:
        return False
    return (
        isinstance(error, MemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (type(error) is RuntimeError and any(x in str(error) for x in ALLOCATION_FAILURES))
        or _is_lack_of_memory(error.__cause__)
    )


def _half_of_the_memory() -> int:
    """Stand in for the free memory, which only Linux states."""
    if not hasattr(os, "sysconf"):  # Windows
        return 4 << 30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all above it, in both versions.

    A container may see only its own group, at the top, so some of them may not exist.
    """
    for line in _read(PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            top, own = CGROUPS / (controller if controllers else ""), Path(path.lstrip("/"))
            yield from (top / group for group in (own, *own.parents))


def _number(file: Path, name: str) -> int:
    """Return the number after `name` at the start of a line, or 0 if there is none."""
    match = re.search(rf"^{name}:?[ \t]+(\d+)", _read(file), re.MULTILINE)
    return int(match[1]) if match else 0


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except OSError:
        return ""
