"""Training, scoring and exporting a run."""

from .checkpoints import Checkpoint, RunFolder
from .configuration import load_config
from .hooks import Interrupted
from .launch import launch
from .logs import console_log
from .trained import evaluate, export
from .training import train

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
