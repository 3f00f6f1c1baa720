"""The training loop, its solver and hooks, and launching it."""

import pkgutil
from typing import Any

from ..errors import Interrupted
from ..logs import console_log
from ..plan.request import load_config
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from .launch import launch

#: First released here. They now stand above this package, so they are looked up on first use.
_MOVED = {
    "train": "api:train_config",
    "evaluate": "api:score_config",
    "export": "export:export",
}

__all__ = [
    "Checkpoint",
    "Interrupted",
    "RunFolder",
    "console_log",
    "evaluate",
    "export",
    "launch",
    "load_config",
    "train",
]


def __getattr__(name: str) -> Any:
    if name not in _MOVED:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"repadapter_d2.{_MOVED[name]}")
