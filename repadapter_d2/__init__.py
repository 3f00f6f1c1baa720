"""Rep-Adapter transfer learning for Detectron2. docs/api.md says what is public.

Detectron2 is imported on first use, so that `repadapter_d2.layers` needs only PyTorch.
"""

import pkgutil
from typing import Any

from .utils.errors import UserError

__version__ = "0.2.0"

_MODULE_OF = {
    "train": "api",
    "Run": "trained_run",
    "cross_validate": "folds",
    "add_repadapter_config": "config",
    "adapt_resnet": "modeling.builders",
    "MergeHook": "external_trainer",
    "with_pretrained": "external_trainer",
}

__all__ = [
    "MergeHook",
    "Run",
    "UserError",
    "adapt_resnet",
    "add_repadapter_config",
    "cross_validate",
    "train",
    "with_pretrained",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULE_OF[name]}:{name}")
