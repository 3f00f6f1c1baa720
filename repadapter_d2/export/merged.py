"""The merged/ folder: a detector that stock Detectron2 builds and loads by itself."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor

from ..engine.hooks.saving import AtCheckpoints
from ..files import serialised, write_atomically, write_json
from ..logs import logger
from ..methods import CannotMerge
from ..runs.checkpoint import Checkpoint
from ..runs.stock import as_float32, record, stock_settings
from .verify import verified_stock


def write_merged(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    """Merge a model, verify the result, and return its relative error."""
    stock, error = verified_stock(model, cfg, image)
    state = {k: v for k, v in stock.state_dict().items() if "num_batches_tracked" not in k}
    content = {"model": as_float32(state), "repadapter": record(cfg)}
    config = yaml.safe_dump(stock_settings(cfg, folder / "model.pth"), default_flow_style=None)

    # A new folder appears whole. In a run's own, only the weights change, in one rename.
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    try:
        write_atomically(target / "config.yaml", config)
        write_json(target / "classes.json", cfg.DATASETS.CLASSES)
        write_atomically(target / "model.pth", serialised(content))
        if target != folder:
            target.rename(folder)
    finally:
        if target != folder:
            shutil.rmtree(target, ignore_errors=True)
    return error


class Merging(AtCheckpoints):
    """Keeps a run's merged/ up to date."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.mergeable = folder, True

    def use(self, checkpoint: Checkpoint) -> None:
        if not self.mergeable or not comm.is_main_process():
            return
        try:
            error = write_merged(*checkpoint.detector(), checkpoint.image, self.folder)
        except CannotMerge as reason:
            self.mergeable = False
            logger.warning(f"{reason} This run writes no merged/.")
            return
        self.trainer.results["merge_error"] = error
        logger.info(
            f"Saved and merged step {checkpoint.step}: the stock model's features match "
            f"to {error:.1e} (relative)."
        )
