"""Deployable forms of a trained model. Each is run against the model before it is written."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from .merged import merged_file, write_merged

__all__ = ["merged_file", "write_export", "write_merged"]


def write_export(kind: str, model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> Path:
    write_merged(model, cfg, image, folder)
    return folder
