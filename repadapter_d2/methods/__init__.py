"""Transfer methods, one file each. Importing one registers it."""

from . import finetune, frozen, l2sp, lora, rep_adapter, snf  # noqa: F401
from .base import METHODS, CannotMerge, Method, build_method

__all__ = ["METHODS", "CannotMerge", "Method", "build_method"]
