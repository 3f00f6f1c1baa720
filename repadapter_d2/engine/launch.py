"""Run a job in one process per device: started here, or by torchrun."""

import contextlib
import gc
import os
import signal
import socket
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from detectron2.utils import comm

from ..utils.errors import Interrupted, UserError
from ..utils.logs import console_log
from ..utils.signals import STOP_SIGNALS


def launch(
    job: Callable[[], Any],
    *,
    cuda: bool,
    devices: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Run `job` in one process per device.

    Unlike Detectron2's `launch`, this works on CPUs and under torchrun, and forwards stop signals.
    """
    if devices < 1 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus must be 1 or more, and --machine-rank below --num-machines.")
    if cuda and devices > torch.cuda.device_count():
        raise UserError(
            f"--num-gpus is {devices}, but this machine has {torch.cuda.device_count()}."
        )
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if devices * machines > 1:
            raise UserError("torchrun sets the processes: leave out --num-gpus and --num-machines.")
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
        with process_group(cuda, int(os.environ["LOCAL_RANK"]), local_size):
            job()
    elif devices * machines == 1:
        job()
    else:
        if url == "auto":
            if machines > 1:
                raise UserError("Several machines need --dist-url tcp://HOST:PORT of the first.")
            with socket.create_server(("127.0.0.1", 0)) as probe:
                url = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
        spawn(job, cuda, devices, machine_rank * devices, machines * devices, url)


@contextlib.contextmanager
def process_group(
    cuda: bool, local_rank: int, local_size: int, **rendezvous: Any
) -> Iterator[None]:
    """Join the distributed process group for the block."""
    if cuda:
        torch.cuda.set_device(local_rank)
    # Ranks wait while the first one checks the data or scores a large set.
    dist.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(hours=2), **rendezvous)
    # For `comm.get_local_rank`. Detectron2 0.6 has no function to set it: its launcher assigns it.
    comm._LOCAL_PROCESS_GROUP, _ = dist.new_subgroups(local_size)
    # No `finally`: closing would fail the other ranks first, and their errors would hide the cause.
    yield
    # A gloo thread that frees a tensor while Python exits aborts the process. The threads end only
    # with the last reference to their group, and a discarded DDP and Detectron2's cache hold one.
    gc.collect()
    comm._get_global_gloo_group.cache_clear()
    comm._LOCAL_PROCESS_GROUP = None
    dist.destroy_process_group()


def spawn(
    job: Callable[[], Any], cuda: bool, devices: int, first_rank: int, world_size: int, url: str
) -> None:
    """Start this machine's ranks and wait for them. Raise the first user error that one reports."""
    errors = mp.get_context("spawn").SimpleQueue()
    ranks = mp.spawn(
        worker, (job, cuda, first_rank, world_size, url, devices, errors), devices, join=False
    )

    received = []

    def forward_signal(number: int, _: Any) -> None:
        received.append(number)
        for process in ranks.processes:
            process.terminate()

    previous_handlers = {number: signal.signal(number, forward_signal) for number in STOP_SIGNALS}
    try:
        while not ranks.join(timeout=1) and errors.empty():
            pass
    except (mp.ProcessRaisedException, mp.ProcessExitedException):
        if errors.empty() and not received:
            raise
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if not errors.empty():
        error = errors.get()
        for process in ranks.processes:
            process.join(timeout=10)
            process.kill()
        raise error
    if received:
        raise Interrupted("Stopped.", received[0])


def worker(
    index: int,
    job: Any,
    cuda: bool,
    first_rank: int,
    world_size: int,
    url: str,
    devices: int,
    errors: Any,
) -> None:
    """Run `job` as one rank. Errors that need no traceback go to the `errors` queue."""
    torch.set_num_threads(max(1, torch.get_num_threads() // devices))
    # Or loader workers would be spawned like this rank: slowly, and without our logging set-up.
    mp.set_start_method(None, force=True)
    rendezvous = {"init_method": url, "rank": first_rank + index, "world_size": world_size}
    with process_group(cuda, index, devices, **rendezvous), console_log():
        try:
            job()
        except (UserError, Interrupted, OSError) as error:
            errors.put(error)
