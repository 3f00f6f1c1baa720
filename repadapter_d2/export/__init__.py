"""Deployable forms of a trained model. Each is run against the model before it is written."""

import logging
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from ..errors import UserError
from .merged import merged_file, write_merged
from .portable import write_onnx, write_torchscript
from .trunk import write_torchvision

__all__ = ["merged_file", "write_export", "write_merged"]

logger = logging.getLogger(__name__)

WRITERS = {
    "detectron2": write_merged,
    "torchvision": write_torchvision,
    "torchscript": write_torchscript,
    "onnx": write_onnx,
}


def write_export(kind: str, model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> Path:
    """Write one format into `folder`, after checking it against the model on `image`."""
    if kind not in WRITERS:
        raise UserError(f"There is no format {kind!r}; choose from {', '.join(WRITERS)}.")
    error = WRITERS[kind](model, cfg, image, folder)
    measure = "boxes to {:.1e} px" if kind in ("torchscript", "onnx") else "features to {:.1e}"
    logger.info(f"The export matches the trained model's {measure.format(error)}.")
    return folder
