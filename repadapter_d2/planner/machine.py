"""Measure the devices, cores and memory that a run may use."""

import math
import os
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm

from ..utils.comm import all_gather

SHARED_MEMORY = Path("/dev/shm")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")
MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


class Machine(NamedTuple):
    #: Such as "cpu" or "cuda".
    device: str
    #: The devices that train, on all machines and on this one.
    devices: int
    local_devices: int
    cores: int
    #: In bytes. Loader workers pass their batches through the shared memory.
    memory: int
    shared_memory: float


def measure_machine(device: str) -> Machine:
    """Every rank must call this."""
    return Machine(
        device,
        devices=comm.get_world_size(),
        local_devices=all_gather(platform.node()).count(platform.node()),
        cores=usable_cores(),
        memory=usable_memory(),
        shared_memory=shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf,
    )


def usable_cores() -> int:
    """Return the cores that this process may use, which in a container are not the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if CPU_QUOTA.is_file():
        quota, period = CPU_QUOTA.read_text().split()
        if quota != "max":
            return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1


def usable_memory() -> int:
    """Return the bytes of memory that this process may use, in a container too."""
    if not hasattr(os, "sysconf"):  # Windows
        return 8 * 2**30
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if MEMORY_LIMIT.is_file() and (limit := MEMORY_LIMIT.read_text().strip()) != "max":
        return min(memory, int(limit))
    return memory
