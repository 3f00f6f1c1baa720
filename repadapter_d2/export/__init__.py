"""Deployable formats, one file each. Each is run against the model before it is written."""

import dataclasses
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, LazyConfig, instantiate
from torch import Tensor

from ..engine.calibration import calibrated
from ..engine.isolation import isolated
from ..errors import UserError
from ..files import require_empty
from ..plan.afterwards import another_trainers_config, plan_recalibration
from ..plan.theirs import config_of
from ..runs.checkpoint import probe_image
from ..runs.folder import RunFolder
from ..runs.opening import Stored
from ..runs.stock import merged_file
from .int8 import write_int8
from .merged import write_merged
from .onnx import write_onnx
from .torchscript import write_torchscript
from .torchvision import write_torchvision
from .traceable import quiet_tracer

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
    with quiet_tracer():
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
    device: str = "cpu",
    int8: bool = False,
) -> Path:
    """Export a run's last checkpoint, or a given one. Returns the folder written.

    `config_file` is for a stock `DefaultTrainer`'s checkpoint, which holds no config.
    A TorchScript file runs only on the `device` that it was traced on.
    """
    if int8 and kind != "onnx":
        raise UserError("--int8 is for --format onnx.")
    if output is not None:
        require_empty(Path(output))
    stored, cfg = Stored(source), None
    path = stored.path
    if str(config_file).endswith(".py"):
        return export_lazy(stored, str(config_file), kind, Path(output or numbered(path, "merged")))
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
        name = "merged" if kind == "detectron2" else kind + "_int8" * int8
        is_last = stored.is_merged or path == RunFolder(path.parent).last_checkpoint()
        # What MergeHook wrote is better: it has class names, and recalibrated statistics.
        is_hooks = (
            stored.is_another_trainers and kind == "detectron2" and (path.parent / name).exists()
        )
        output = path.parent / name if is_last and not is_hooks else numbered(path, name)
    if int8:
        model, cfg = checkpoint.detector()
        write_int8(
            model,
            plan_recalibration(dataclasses.replace(checkpoint, cfg=cfg), None),
            checkpoint.image,
            Path(output),
        )
        return Path(output)
    return write_export(
        kind,
        *checkpoint.detector(device if kind == "torchscript" else "cpu"),
        checkpoint.image,
        Path(output),
    )


def numbered(checkpoint: Path, name: str) -> Path:
    return checkpoint.parent / f"{name}_{checkpoint.stem.removeprefix('model_')}"


def export_lazy(stored: Stored, config_file: str, kind: str, folder: Path) -> Path:
    if kind != "detectron2" or not stored.is_another_trainers or not Path(config_file).is_file():
        raise UserError(f"{config_file} must be a LazyConfig, for --format detectron2 of its run.")
    logger.info(f"Running {config_file}, which is Python, to build the model.")
    model = instantiate(LazyConfig.load(config_file).model)
    cfg = config_of(model, None, None)
    stored.model(cfg).restore(model)
    write_merged(model, cfg, probe_image(), folder, configured=False)
    return folder
