"""Deployable formats, one file each. Each is run against the model before it is written."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import Tensor

from ..engine.calibration import calibrated
from ..engine.isolation import isolated
from ..errors import UserError
from ..files import require_empty
from ..plan.afterwards import another_trainers_config
from ..runs.folder import RunFolder
from ..runs.opening import Stored
from ..runs.stock import merged_file
from .merged import write_merged
from .onnx import write_onnx
from .torchscript import write_torchscript
from .torchvision import write_torchvision

__all__ = ["merged_file", "write_export", "write_merged"]
from ..logs import logger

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


@isolated()
def export(
    source: str | Path,
    kind: str = "detectron2",
    output: str | Path | None = None,
    config_file: str | Path | None = None,
) -> Path:
    """Export a run's last checkpoint, or a given one. Returns the folder written.

    `config_file` is for a stock `DefaultTrainer`'s checkpoint, which holds no config.
    """
    if output is not None:
        require_empty(Path(output))
    stored, cfg = Stored(source), None
    path = stored.path
    if stored.is_another_trainers:
        if not Path(config_file := config_file or stored.config_file).is_file():
            raise UserError(
                f"{path} holds no config, nor is there {config_file}. Use --config-file."
            )
        cfg = another_trainers_config(config_file)
        logger.info("This checkpoint is another trainer's: it is exported with its own statistics.")
    checkpoint = calibrated(stored.model(cfg))
    if output is None:
        # merged/ always belongs to the last checkpoint.
        name = "merged" if kind == "detectron2" else kind
        is_last = stored.is_merged or path == RunFolder(path.parent).last_checkpoint()
        output = path.parent / (name if is_last else f"{name}_{path.stem.removeprefix('model_')}")
    return write_export(kind, *checkpoint.detector(), checkpoint.image, Path(output))
