"""Run a job in one process a device: started here, or by torchrun."""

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

from ..data.batches import STOP_SIGNALS
from ..errors import Interrupted, UserError
from ..logs import console_log


def launch(
    job: Callable[[], Any],
    *,
    cuda: bool,
    devices: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    url: str = "auto",
) -> None:
    """Detectron2's `launch`, but also on CPU and under torchrun, and passing on stop signals."""
    if devices < 1 or not 0 <= machine_rank < machines:
        raise UserError("--num-gpus must be 1 or more, and --machine-rank below --num-machines.")
    if cuda and devices > torch.cuda.device_count():
        raise UserError(
            f"--num-gpus is {devices}, but this machine has {torch.cuda.device_count()}."
        )
    if "LOCAL_RANK" in os.environ and "WORLD_SIZE" in os.environ:
        if devices * machines > 1:
            raise UserError("torchrun sets the processes: leave out --num-gpus and --num-machines.")
        with process_group(cuda, int(os.environ["LOCAL_RANK"])):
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
def process_group(cuda: bool, local_rank: int, **rendezvous: Any) -> Iterator[None]:
    if cuda:
        torch.cuda.set_device(local_rank)
    # Ranks wait while the first one checks the data or scores a large set.
    dist.init_process_group("nccl" if cuda else "gloo", timeout=timedelta(hours=2), **rendezvous)
    # No `finally`: closing would fail the other ranks first, and their errors would hide the cause.
    yield
    # A gloo thread that frees a tensor while Python exits aborts the process. The threads end only
    # with the last reference to their group, and a discarded DDP and Detectron2's cache hold one.
    gc.collect()
    comm._get_global_gloo_group.cache_clear()
    dist.destroy_process_group()


def spawn(
    job: Callable[[], Any], cuda: bool, devices: int, first: int, world: int, url: str
) -> None:
    errors = mp.get_context("spawn").SimpleQueue()
    threads = max(1, torch.get_num_threads() // devices)
    ranks = mp.spawn(worker, (job, cuda, first, world, url, threads, errors), devices, join=False)

    received = []

    def pass_on(number: int, _: Any) -> None:
        received.append(number)
        for process in ranks.processes:
            process.terminate()

    before = {number: signal.signal(number, pass_on) for number in STOP_SIGNALS}
    try:
        while not ranks.join(timeout=1) and errors.empty():
            pass
    except (mp.ProcessRaisedException, mp.ProcessExitedException):
        if errors.empty() and not received:
            raise
    finally:
        for number, handler in before.items():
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
    index: int, job: Any, cuda: bool, first: int, world: int, url: str, threads: int, errors: Any
) -> None:
    torch.set_num_threads(threads)
    # Or loader workers would be spawned like this rank: slowly, and without our logging set-up.
    mp.set_start_method(None, force=True)
    rendezvous = {"init_method": url, "rank": first + index, "world_size": world}
    with process_group(cuda, index, **rendezvous), console_log():
        try:
            job()
        except (UserError, Interrupted, OSError) as error:
            errors.put(error)
