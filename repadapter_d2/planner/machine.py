"""Measure the devices, cores and memory that a run may use."""

import math
import platform
import shutil
from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm

from ..utils.comm import all_gather
from ..utils.resources import spare_memory, usable_cores

SHARED_MEMORY = Path("/dev/shm")


class Machine(NamedTuple):
    #: Such as "cpu" or "cuda".
    device: str
    #: The devices that train, on all machines and on this one.
    devices: int
    local_devices: int
    cores: int
    #: In bytes: what caches may take, and what loader workers pass their batches through.
    spare_memory: int
    shared_memory: float


def measure_machine(device: str) -> Machine:
    """Every rank must call this."""
    return Machine(
        device,
        devices=comm.get_world_size(),
        local_devices=all_gather(platform.node()).count(platform.node()),
        cores=usable_cores(),
        spare_memory=min(all_gather(spare_memory())),
        shared_memory=shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else math.inf,
    )
