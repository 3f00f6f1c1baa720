"""This package's messages go to the console; those and Detectron2's go to the log file."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from logging.handlers import MemoryHandler
from pathlib import Path

from detectron2.utils import comm

PACKAGE = "repadapter_d2"


class Console(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


@contextlib.contextmanager
def attached(logger: logging.Logger, handler: logging.Handler, level: int) -> Iterator[None]:
    before = logger.level
    logger.setLevel(level)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
        with contextlib.suppress(OSError):  # A full disk has been reported where it mattered.
            handler.close()


@contextlib.contextmanager
def console_log(level: int = logging.INFO) -> Iterator[None]:
    """Print this package's messages on the main rank, and keep other libraries' quiet."""
    console = logging.StreamHandler(sys.stdout)
    console.setFormatter(Console())
    console.setLevel(level)
    console.addFilter(lambda _: comm.is_main_process())
    logging.captureWarnings(True)
    try:
        with (
            attached(logging.getLogger(), logging.NullHandler(), logging.INFO),
            attached(logging.getLogger(PACKAGE), console, logging.DEBUG),
        ):
            yield
    finally:
        logging.captureWarnings(False)


class LogFile(MemoryHandler):
    """Holds records until `open`, because a refused run must not touch its folder."""

    def __init__(self) -> None:
        super().__init__(capacity=1)

    def open(self, folder: Path) -> None:
        rank = comm.get_rank()
        folder.mkdir(parents=True, exist_ok=True)
        file = QuietFile(folder / (f"log.txt.rank{rank}" if rank else "log.txt"), encoding="utf-8")
        file.setFormatter(logging.Formatter("[%(asctime)s] %(name)s %(levelname)s: %(message)s"))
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
    with attached(logging.getLogger(), handler, logging.INFO):
        yield handler
