"""The trainer, its solver and hooks, the dry run, and launching one process per device."""

from ..config.load import load_config
from ..runs.checkpoint import Checkpoint
from ..runs.folder import RunFolder
from ..utils.errors import Interrupted
from .launch import launch

__all__ = ["Checkpoint", "Interrupted", "RunFolder", "launch", "load_config"]
