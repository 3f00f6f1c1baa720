"""Rep-Adapter transfer learning for Detectron2.

Detectron2 is imported on first use, so that `repadapter_d2.layers` needs only PyTorch.
"""

from typing import Any

from .errors import UserError

__all__ = ["UserError", "add_repadapter_config"]


def add_repadapter_config(cfg: Any) -> None:
    """Add this package's keys to a Detectron2 config and register its backbone builders."""
    from . import config
    from .modeling import builders  # noqa: F401  (importing them registers them)

    config.add_keys(cfg)
