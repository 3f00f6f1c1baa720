"""The stream of training batches."""

import contextlib
import itertools
import multiprocessing
import signal
from collections.abc import Generator, Iterator

from detectron2.config import CfgNode
from detectron2.data import build_detection_train_loader

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def training_batches(cfg: CfgNode) -> Iterator[Iterator[list[dict]]]:
    """Endless batches, from workers that ignore Ctrl-C and SIGTERM.

    Terminals and clusters signal every process of a job, and a dead worker would raise an error
    in the trainer while it saves.
    """
    others = set(multiprocessing.active_children())
    loader = build_detection_train_loader(cfg)

    def stream() -> Generator[list[dict], None, None]:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # Workers inherit the mask.
        try:
            batches = iter(loader)
            first = next(batches)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield from itertools.chain([first], batches)

    batches = stream()
    try:
        yield batches
    finally:
        batches.close()
        # A traceback can keep the loader alive, and Python's SIGTERM at exit would then hang.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
