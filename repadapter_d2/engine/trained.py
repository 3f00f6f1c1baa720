"""Scoring and exporting what a run has saved."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import read_image
from detectron2.utils import comm
from matplotlib import cbook

from .. import pretrained
from ..config import default_config
from ..data import prepare_data
from ..errors import UserError
from ..export import write_export
from ..files import require_empty
from ..modeling.detector import build_detector
from . import planning
from .calibration import recalibrate
from .checkpoints import Checkpoint, RunFolder
from .configuration import load_config
from .loader import training_batches
from .logs import log_file
from .scoring import score

logger = logging.getLogger(__name__)


def evaluate(cfg: CfgNode, weights: str = "") -> dict[str, dict[str, float]]:
    """Score `weights`, else the last checkpoint in OUTPUT_DIR, else MODEL.WEIGHTS."""
    cfg = cfg.clone()
    with log_file() as log:
        planning.fit_to_machine(cfg)
        folder = RunFolder(cfg.OUTPUT_DIR)
        cfg.MODEL.WEIGHTS = weights or str(folder.last_checkpoint() or cfg.MODEL.WEIGHTS)
        if not cfg.MODEL.WEIGHTS:
            raise UserError(f"Nothing to score: no checkpoint in {folder.path}, no MODEL.WEIGHTS.")
        path = pretrained.fetch(cfg.MODEL.WEIGHTS)
        content = pretrained.read_file(path)
        if Checkpoint.recognises(content):
            checkpoint = Checkpoint.load(path, content)
            planning.inherit(cfg, checkpoint.cfg)
            if cfg.DATASETS.DIR:
                checkpoint.cfg.DATASETS = cfg.DATASETS.clone()  # The data may have moved.
            calibrated(checkpoint, cfg.MODEL.DEVICE)
            for key in ("TRANSFER", "RESNETS", "BACKBONE"):
                cfg.MODEL[key] = checkpoint.cfg.MODEL[key]
            prepare_data(cfg, training=False)
            planning.compare_with_saved(cfg, checkpoint.cfg, only=("MODEL.", "INPUT."))
            model = build_detector(cfg)
            checkpoint.restore(model)
        else:
            model = plain_detector(cfg, pretrained.find_weights(content, path, cfg))
        log.open(folder.path)
        logger.info(f"Scoring {path}")
        return score(cfg, model)


def plain_detector(cfg: CfgNode, weights: pretrained.Weights) -> Any:
    """A merged or stock detector, whole, for scoring."""
    advice = "--eval-only needs a checkpoint or merged/ folder of this model as MODEL.WEIGHTS."
    if not weights.heads:
        raise UserError(f"{cfg.MODEL.WEIGHTS} holds only a backbone. {advice}")
    cfg.MODEL.TRANSFER.METHOD, cfg.MODEL.RESNETS.NORM = "finetune", "FrozenBN"
    cfg.DATASETS.CLASSES = weights.classes or cfg.DATASETS.CLASSES
    pretrained.set_preprocessing(cfg, weights)
    prepare_data(cfg, training=False)
    model = build_detector(cfg)
    if missing := pretrained.load_weights(model, weights, cfg, tuple):
        raise UserError(f"{cfg.MODEL.WEIGHTS} has no fitting {missing[0]}. {advice}")
    return model


def calibrated(checkpoint: Checkpoint, device: str | None = None) -> Checkpoint:
    """Recalibrate, in memory, a checkpoint that an interrupted run saved in haste."""
    precise = checkpoint.cfg.TEST.PRECISE_BN
    if not checkpoint.calibrated and precise.ENABLED:
        logger.info("Recalibrating the interrupted run's statistics on its training data.")
        model, cfg = checkpoint.detector(device)
        cfg.SOLVER.IMS_PER_BATCH = (
            cfg.SOLVER.IMS_PER_BATCH // checkpoint.devices * comm.get_world_size()
        )
        prepare_data(cfg)
        with training_batches(cfg) as batches:
            recalibrate(model.train(), batches, precise.NUM_ITER)
        checkpoint.model = model.state_dict()
    return checkpoint


def checkpoint_path(source: str | Path) -> Path:
    path = RunFolder(source).last_checkpoint() if Path(source).is_dir() else Path(source)
    if path is None or not path.is_file():
        raise UserError(f"{source} is neither a checkpoint nor a run folder that holds one.")
    return path


def export(
    source: str | Path,
    kind: str = "detectron2",
    output: str | Path | None = None,
    config_file: str | Path | None = None,
) -> Path:
    """Export a run's last checkpoint, or a given one. Returns the folder written.

    `config_file` is for a stock `DefaultTrainer`'s checkpoint, which holds no config.
    """
    path = checkpoint_path(source)
    if output is not None:
        require_empty(Path(output))
    content = pretrained.read_file(path)
    if Checkpoint.recognises(content):
        checkpoint = calibrated(Checkpoint.load(path, content))
    else:
        checkpoint = from_stock_trainer(path, content, config_file or RunFolder(path.parent).config)
    if output is None:
        # merged/ always belongs to the last checkpoint.
        name = "merged" if kind == "detectron2" else kind
        is_last = path == RunFolder(path.parent).last_checkpoint()
        output = path.parent / (name if is_last else f"{name}_{path.stem.removeprefix('model_')}")
    return write_export(kind, *checkpoint.detector(), checkpoint.image, Path(output))


def from_stock_trainer(path: Path, content: Any, config_file: str | Path) -> Checkpoint:
    if not isinstance(content, dict) or not {"model", "iteration"} <= content.keys():
        raise UserError(f"{path} is not a training checkpoint. Give a run folder or a model_*.pth.")
    if not Path(config_file).is_file():
        raise UserError(
            f"{path} holds no config, and there is no {config_file}. Use --config-file."
        )
    cfg = load_config(config_file)
    planning.inherit(cfg, default_config())  # That trainer takes no preprocessing from the weights.
    cfg.DATASETS.CLASSES = [str(index) for index in range(cfg.MODEL.ROI_HEADS.NUM_CLASSES)]
    logger.info("This checkpoint is another trainer's: it is exported with its own statistics.")
    photo = read_image(cbook.get_sample_data("grace_hopper.jpg", False), cfg.INPUT.FORMAT)
    image = torch.tensor(photo.copy()).permute(2, 0, 1)
    return Checkpoint(content["model"], cfg, content["iteration"] + 1, {}, image, True, 1, {}, 0)
