"""Logging. The console gets this package's messages; log.txt also gets details and Detectron2's."""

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
LIBRARY_LOGGERS = [logging.getLogger(name) for name in ("detectron2", "fvcore", "py.warnings")]
# iopath 0.1.9 logs a harmless traceback at its first use, which Python prints if nothing listens.
logging.getLogger("iopath").addHandler(logging.NullHandler())

_suppressed = ContextVar("suppressed", default=False)
logger.addFilter(lambda _: not _suppressed.get())


class ConsoleHandler(logging.Handler):
    """Prints the main rank's messages to standard output, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if comm.is_main_process():
            prefix = "Warning: " if record.levelno >= logging.WARNING else ""
            text = (prefix + record.getMessage()).encode(errors="replace").decode()
            tqdm.write(text, sys.stdout)
            sys.stdout.flush()


@contextlib.contextmanager
def attach_handler(handler: logging.Handler, *loggers: logging.Logger) -> Iterator[None]:
    """Send the loggers' records to `handler`, and not to the root logger, within the block."""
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
    """Print this package's messages, unless its logger has a handler. Silence the libraries."""
    console = logging.NullHandler() if logger.handlers else ConsoleHandler(level)
    with attach_handler(console, logger), attach_handler(logging.NullHandler(), *LIBRARY_LOGGERS):
        yield


@contextlib.contextmanager
def suppress_logs() -> Iterator[None]:
    """Drop log messages within the block, for work that will be repeated, such as a dry run."""
    token = _suppressed.set(True)
    try:
        yield
    finally:
        _suppressed.reset(token)


class LogFile(MemoryHandler):
    """Buffers this thread's records until `open`, since a refused run must write nothing."""

    def __init__(self) -> None:
        super().__init__(capacity=1)
        thread = threading.get_ident()
        self.addFilter(lambda record: record.thread == thread and not _suppressed.get())

    def open(self, folder: Path) -> None:
        """Start writing to the folder's log.txt, or to log.txt.rankN on the other ranks."""
        rank = comm.get_rank()
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / (f"log.txt.rank{rank}" if rank else "log.txt")
        file = QuietFileHandler(path, encoding="utf-8", errors="replace")
        file.setFormatter(logging.Formatter("[%(asctime)s] %(module)s %(levelname)s: %(message)s"))
        self.setTarget(file)

    def close(self) -> None:
        file = self.target
        super().close()
        if file:
            file.close()


class QuietFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore a failed write: on a full disk, the next checkpoint gives one clear error."""


@contextlib.contextmanager
def log_file() -> Iterator[LogFile]:
    """Log to the console and to a `LogFile`, which also records an exception's traceback."""
    handler = LogFile()
    with console_log(), attach_handler(handler, logger, *LIBRARY_LOGGERS):
        try:
            yield handler
        except Exception:
            logger.debug("Ended by an exception:", exc_info=True)
            raise
