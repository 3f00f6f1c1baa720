"""The signals that stop a job, and data loader workers that outlast them."""

import contextlib
import multiprocessing
import signal
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def workers_ignore_signals(loader: DataLoader) -> Iterator[Iterator[Any]]:
    """Iterate over a loader with workers that ignore Ctrl-C and SIGTERM.

    Terminals and clusters signal every process of a job, and a dead worker would raise an error
    in the trainer while it saves.
    """
    other_children = set(multiprocessing.active_children())
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):  # Not on Windows. Workers inherit the mask.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        # This calls iter(loader) at once, and so starts the workers while the signals are blocked.
        batches = (batch for batch in loader)
    workers = set(multiprocessing.active_children()) - other_children
    try:
        yield batches
    finally:
        batches.close()
        # A traceback can keep the loader alive, and Python's SIGTERM at exit would then hang.
        for worker in workers:
            worker.kill()
