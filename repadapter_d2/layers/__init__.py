"""The Rep-Adapter block and its helpers, in pure PyTorch."""

from .block import RepAdapterConv2d
from .convert import adapt, merge
from .norms import FixedBatchNorm2d, SyncedBatchNorm2d

__all__ = ["FixedBatchNorm2d", "RepAdapterConv2d", "SyncedBatchNorm2d", "adapt", "merge"]
