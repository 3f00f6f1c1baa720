"""Show the progress of a long loop."""

import io
import sys
from typing import Any

from detectron2.utils import comm
from tqdm import tqdm

from .logs import logger

SECONDS_BETWEEN_LOG_LINES = 60


class ProgressBar(tqdm):
    """A tqdm bar on a terminal. Into a file or a pipe, it logs a line every minute instead."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        self.on_terminal = sys.stderr.isatty()
        settings |= {"leave": False, "disable": not comm.is_main_process()}
        if not self.on_terminal:
            settings |= {
                "file": io.StringIO(),
                "delay": SECONDS_BETWEEN_LOG_LINES,
                "mininterval": SECONDS_BETWEEN_LOG_LINES,
                "miniters": 1,
                "bar_format": "{desc}: {n_fmt} of {total_fmt}, {remaining} left",
            }
        super().__init__(*args, **settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if self.on_terminal:
            return super().display(msg, pos)
        if msg is None:  # tqdm passes an empty message to erase the bar.
            logger.info(str(self))
        return False
