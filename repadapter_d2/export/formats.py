"""`repadapter export`: open a trained model, choose the output folder, and write one format."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode, LazyConfig, instantiate

from ..planner.external import config_from_model, read_external_config, with_class_names
from ..runs.folder import RunFolder
from ..runs.load import ModelFile, load_model, read_model_file
from ..runs.merged_folder import write_merged
from ..runs.recalibration import reload_run_data
from ..runs.trained_model import TrainedModel
from ..utils.errors import UserError
from ..utils.files import require_empty
from ..utils.logs import logger
from ..utils.seeds import preserve_global_state
from .int8 import write_int8
from .onnx import write_onnx
from .torchscript import write_torchscript
from .torchvision import write_torchvision
from .traceable import quiet_tracer

#: Each writer checks its export against the model, writes it, and returns the largest error.
WRITERS = {
    "detectron2": write_merged,
    "torchvision": write_torchvision,
    "torchscript": write_torchscript,
    "onnx": write_onnx,
}


@preserve_global_state()
def export_model(
    source: str | Path,
    format: str = "detectron2",
    output: str | Path | None = None,
    config_file: str | Path | None = None,
    device: str | torch.device = "cpu",
    int8: bool = False,
) -> Path:
    """Export a run, a checkpoint or a merged folder. Return the folder that was written.

    Args:
        config_file: for another trainer's checkpoint, which holds no config.
        device: a TorchScript file runs only on the device that it was traced on.
    """
    if format not in WRITERS:
        raise UserError(f"There is no format {format!r}; choose from {', '.join(WRITERS)}.")
    if int8 and format != "onnx":
        raise UserError("--int8 is for --format onnx.")
    if output is not None:
        require_empty(Path(output))
    file = read_model_file(source)
    folder = Path(output) if output else default_output(file, format, int8)
    if str(config_file).endswith(".py"):
        export_lazy_config_checkpoint(file, Path(str(config_file)), format, folder)
        return folder

    if file.is_from_external_trainer:
        trained = load_external_checkpoint(file, Path(config_file or file.config_file))
    else:
        trained = load_model(file)
    model, cfg = trained.detector(device if format == "torchscript" else "cpu")
    if int8:
        write_int8(model, reload_run_data(cfg), folder)
    else:
        write_export(format, model, cfg, folder)
    return folder


def write_export(format: str, model: Any, cfg: CfgNode, folder: Path) -> None:
    """Write one format into `folder`, and log how closely it matches the model."""
    with quiet_tracer():
        error = WRITERS[format](model, cfg, folder)
    if format in ("torchscript", "onnx"):
        logger.info(f"The export's boxes match the trained model's to {error:.1e} px.")
    else:
        logger.info(f"The export's features match the trained model's to {error:.1e} (relative).")


def default_output(file: ModelFile, format: str, int8: bool) -> Path:
    """Return the folder for an export with no --output, such as RUN/onnx or RUN/merged_best."""
    name = f"{format}_int8" if int8 else format
    if format == "detectron2":
        if file.is_merged:
            return file.path.parent
        name = "merged"
    elif file.run:
        return file.run.path / name
    folder = file.path.parent / name
    if file.is_merged:
        return folder
    is_last = file.path == RunFolder(file.path.parent).last_checkpoint()
    # MergeHook's merged/ is better than this one: it has class names and recalibrated statistics.
    would_replace_hooks = file.is_from_external_trainer and name == "merged" and folder.exists()
    if is_last and not would_replace_hooks:
        return folder
    return folder.with_name(f"{name}_{file.path.stem.removeprefix('model_')}")


def load_external_checkpoint(file: ModelFile, config_file: Path) -> TrainedModel:
    """Return the model in another trainer's checkpoint, given that trainer's YAML config."""
    if not config_file.is_file():
        raise UserError(
            f"{file.path} holds no config, nor is there {config_file}. Use --config-file."
        )
    logger.info("This checkpoint is from another trainer, so its BN statistics are used as saved.")
    return TrainedModel(model=file.content["model"], cfg=read_external_config(config_file))


def export_lazy_config_checkpoint(
    file: ModelFile, config_file: Path, format: str, folder: Path
) -> None:
    """Build the model of a LazyConfig, load its checkpoint, and write the merged weights."""
    if format != "detectron2" or not file.is_from_external_trainer or not config_file.is_file():
        raise UserError(f"{config_file} must be a LazyConfig, for --format detectron2 of its run.")
    logger.info(f"Running {config_file}, which is Python, to build the model.")
    model = instantiate(LazyConfig.load(str(config_file)).model)
    cfg = with_class_names(config_from_model(model), dataset=None)
    TrainedModel(model=file.content["model"], cfg=cfg).restore(model)
    write_merged(model, cfg, folder, lazy_config=True)
