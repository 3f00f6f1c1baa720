"""Rep-Adapter transfer learning for Detectron2. docs/api.md says what is public.

Detectron2 is imported on first use, so that `repadapter_d2.layers` needs only PyTorch.
"""

import pkgutil
from typing import Any

from .errors import UserError

_ON_FIRST_USE = dict.fromkeys(["train", "Run"], "api")
_ON_FIRST_USE |= dict.fromkeys(["add_repadapter_config", "adapt_resnet"], "modeling.builders")
_ON_FIRST_USE |= dict.fromkeys(["MergeHook", "with_pretrained"], "stock_trainer")

__all__ = [
    "MergeHook",
    "Run",
    "UserError",
    "adapt_resnet",
    "add_repadapter_config",
    "train",
    "with_pretrained",
]


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_ON_FIRST_USE[name]}:{name}")
