"""Show the progress of a long loop."""

import io
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from detectron2.utils import comm
from PIL import Image
from tqdm import tqdm
from tqdm.contrib.concurrent import thread_map

from .logs import logger

SECONDS_BETWEEN_LOG_LINES = 60

Result = TypeVar("Result")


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


def map_with_progress(
    function: Callable[[Path], Result], paths: list[Path], title: str
) -> list[Result]:
    """Apply `function` to each image file in threads, since the decoders run without the GIL."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return thread_map(function, paths, desc=title, unit="image", tqdm_class=ProgressBar)
