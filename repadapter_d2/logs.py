"""This package's messages go to the console; those and Detectron2's go to the log file."""

import contextlib
import logging
import sys
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.utils import comm
from tqdm import tqdm

logger = logging.getLogger("repadapter_d2")
LIBRARIES = [logging.getLogger(name) for name in ("detectron2", "fvcore", "py.warnings")]
# iopath 0.1.9 logs a harmless traceback at its first use, which Python prints if nothing listens.
logging.getLogger("iopath").addHandler(logging.NullHandler())

_muted = ContextVar("muted", default=False)
logger.addFilter(lambda _: not _muted.get())


class Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if comm.is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            text = (prefix + record.getMessage()).encode(errors="replace").decode()
            tqdm.write(text, sys.stdout)  # Above any progress bar
            sys.stdout.flush()


@contextlib.contextmanager
def attached(handler: logging.Handler, *loggers: logging.Logger) -> Iterator[None]:
    """Give the loggers' records to `handler`, and none to the caller's root logger."""
    before = [(each.level, each.propagate) for each in loggers]
    for each in loggers:
        each.setLevel(logging.DEBUG if each is logger else logging.INFO)
        each.propagate = False
        each.addHandler(handler)
    try:
        yield
    finally:
        for each, (level, propagate) in zip(loggers, before, strict=True):
            each.removeHandler(handler)
            each.propagate = propagate
            each.setLevel(level)
        with contextlib.suppress(OSError):  # A full disk has been reported where it mattered.
            handler.close()


@contextlib.contextmanager
def console_log(level: int = logging.INFO) -> Iterator[None]:
    """Print this package's messages, unless its logger has a handler, and no other library's."""
    console = logging.NullHandler() if logger.handlers else Console(level)
    with attached(console, logger), attached(logging.NullHandler(), *LIBRARIES):
        yield


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """For work that will be done again."""
    token = _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(token)


class LogFile(MemoryHandler):
    """Holds this thread's records until `open`, because a refused run must not touch its folder."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        thread = threading.get_ident()
        self.addFilter(lambda record: record.thread == thread and not _muted.get())

    def open(self, folder: Path) -> None:
        rank = comm.get_rank()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (f"log.txt.rank{rank}" if rank else "log.txt")
        file = QuietFile(path, encoding="utf-8", errors="replace")
        file.setFormatter(logging.Formatter("[%(asctime)s] %(module)s %(levelname)s: %(message)s"))
        self.setTarget(file)

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            file.close()


class QuietFile(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """On a full disk the next checkpoint gives one clear error, in place of one a line."""


@contextlib.contextmanager
def log_file() -> Iterator[LogFile]:
    handler = LogFile()
    with console_log(), attached(handler, logger, *LIBRARIES):
        try:
            yield handler
        except Exception:
            logger.debug("Ended by an exception:", exc_info=True)
            raise
