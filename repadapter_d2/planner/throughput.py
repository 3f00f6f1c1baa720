"""The rules that fill a GPU and keep it fed: the batch size and the loader's workers."""

import math
import os
import platform
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from detectron2.utils import comm

from ..config.dependent_keys import largest_size
from ..utils.comm import all_gather
from .rules import Rules
from .time_budget import TimeBudget

#: The images per device that are tried, in this order.
BATCH_SIZES = (16, 8, 4, 2, 1)
#: A batch of over 2 images per device must leave this many steps in an epoch, and in the run.
MIN_STEPS_PER_EPOCH, MIN_STEPS = 5, 500
MAX_WORKERS = 8
#: A worker's batches in shared memory: two that wait, and the one in use.
BATCHES_PER_WORKER = 3
SHARED_MEMORY = Path("/dev/shm")
CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def choose_batch_size(
    rules: Rules,
    images: int,
    budget: TimeBudget | None,
    largest_that_fits: Callable[[Sequence[int]], int],
) -> None:
    """On a GPU, take the largest batch that fits and leaves enough steps. Scale the learning rate.

    Args:
        images: the number of training images.
        largest_that_fits: tries numbers of images per device, and returns the first that fits.
    """
    cfg, devices = rules.cfg, comm.get_world_size()
    solver = cfg.SOLVER
    if cfg.MODEL.DEVICE == "cpu" or "SOLVER.IMS_PER_BATCH" in rules.overridden_keys:
        return
    if cfg.MODEL.RESNETS.NORM == "BN":
        rules.reasons["Batch"] = "2 images per device, over which the paper takes batch statistics"
        return

    limit = images / MIN_STEPS_PER_EPOCH
    if budget:
        steps = budget.estimate_steps(largest_size(cfg.INPUT.MIN_SIZE_TRAIN))
        limit = min(limit, steps * solver.IMS_PER_BATCH / MIN_STEPS)
    elif not solver.MAX_ITER:
        limit = min(limit, solver.EPOCHS * images / MIN_STEPS)
    sizes = [size for size in BATCH_SIZES if size <= max(limit / devices, 2)]
    size = largest_that_fits(sizes)
    cause = "the most that fits in memory" if size < sizes[0] else "which leaves enough steps"
    size = max(size // solver.ACCUMULATE, 1) * solver.ACCUMULATE

    # SGD's learning rate is proportional to the batch size, and an adaptive one's to its root.
    growth = size * devices / solver.IMS_PER_BATCH
    learning_rate = solver.BASE_LR * (growth if solver.OPTIMIZER == "SGD" else math.sqrt(growth))
    rules.set_defaults(
        {"SOLVER.IMS_PER_BATCH": size * devices, "SOLVER.BASE_LR": learning_rate},
        "Batch",
        f"{size} images per device, {cause}, at a learning rate of {learning_rate:.2g}",
    )


def choose_workers(rules: Rules, auto_config: bool) -> None:
    """Take as many loader workers as the cores and the shared memory allow.

    A config file's number is only ever lowered, and so is a CPU's, whose cores also train.
    """
    cfg, processes = rules.cfg, local_processes()
    if "DATALOADER.NUM_WORKERS" in rules.overridden_keys:
        return
    on_gpu = cfg.MODEL.DEVICE != "cpu"
    wanted = MAX_WORKERS if auto_config and on_gpu else cfg.DATALOADER.NUM_WORKERS
    cores = usable_cores()
    workers, cause = min(wanted, max(cores // processes - 1, 1)), f"for {cores} cores"

    if SHARED_MEMORY.is_dir():
        keys, free = cfg.INPUT, shutil.disk_usage(SHARED_MEMORY).free
        pixels = (largest_size(keys.MIN_SIZE_TRAIN) or keys.MAX_SIZE_TRAIN) * keys.MAX_SIZE_TRAIN
        image_bytes = 3 * pixels * (1 + keys.SCALE_JITTER) ** 2
        images = cfg.SOLVER.IMS_PER_BATCH // comm.get_world_size() * processes
        if (room := int(free / (BATCHES_PER_WORKER * images * image_bytes))) < workers:
            workers = room
            cause = f"as {SHARED_MEMORY} has only {free >> 20} MB (Docker's --shm-size raises it)"
    if workers != cfg.DATALOADER.NUM_WORKERS:
        reason = f"{workers} to load images, per device, {cause}"
        rules.set_defaults({"DATALOADER.NUM_WORKERS": workers}, "Workers", reason)


def local_processes() -> int:
    """Return how many ranks run on this machine."""
    return all_gather(platform.node()).count(platform.node())


def usable_cores() -> int:
    """Return the cores that this process may use, which in a container are not the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if CPU_QUOTA.is_file():
        quota, period = CPU_QUOTA.read_text().split()
        if quota != "max":
            return min(cores or 1, math.ceil(int(quota) / int(period)))
    return cores or 1
