"""Streams of batches that outlast a stop signal."""

import contextlib
import itertools
import multiprocessing
import signal
from collections.abc import Generator, Iterable, Iterator

from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def training_batches(cfg: CfgNode) -> contextlib.AbstractContextManager[Iterator[list[dict]]]:
    """Endless batches."""
    return shielded(build_detection_train_loader(cfg))


@contextlib.contextmanager
def shielded(loader: Iterable[list[dict]]) -> Iterator[Iterator[list[dict]]]:
    """A loader's batches, from workers that ignore Ctrl-C and SIGTERM.

    Terminals and clusters signal every process of a job, and a dead worker would raise an error
    in the trainer while it saves.
    """
    others = set(multiprocessing.active_children())

    def stream() -> Generator[list[dict], None, None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Workers inherit the mask.
        try:
            batches = iter(loader)
            first = list(itertools.islice(batches, 1))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from itertools.chain(first, batches)

    batches = stream()
    try:
        yield batches
    finally:
        batches.close()
        # A traceback can keep the loader alive, and Python's SIGTERM at exit would then hang.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
