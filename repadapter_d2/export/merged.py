"""The merged/ folder: a detector that stock Detectron2 builds and loads by itself."""

import dataclasses
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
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
from ..runs.folder import RunFolder
from ..runs.stock import as_float32, record, stock_settings
from .verify import plain_twin, verified_stock


def write_merged(
    model: Any, cfg: CfgNode, image: Tensor, folder: Path, configured: bool = True
) -> float:
    """Merge a model, verify the result, and return its relative error.

    A LazyConfig's model is not `configured`: `cfg` does not build it, nor is config.yaml written.
    """
    stock, error = verified_stock(model, cfg, image, None if configured else plain_twin(model))
    state = {k: v for k, v in stock.state_dict().items() if "num_batches_tracked" not in k}
    content = {"model": as_float32(state), "repadapter": record(cfg)}
    write_files(folder, cfg, serialised(content), configured)
    return error


def write_files(
    folder: Path, cfg: CfgNode, weights: bytes | memoryview, configured: bool = True
) -> None:
    config = yaml.safe_dump(stock_settings(cfg, folder / "model.pth"), default_flow_style=None)

    # A new folder appears whole. In a run's own, only the weights change, in one rename.
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    try:
        if configured:
            write_atomically(target / "config.yaml", config)
        write_json(target / "classes.json", cfg.DATASETS.CLASSES)
        write_atomically(target / "model.pth", weights)
        if target != folder:
            target.rename(folder)
    finally:
        if target != folder:
            shutil.rmtree(target, ignore_errors=True)


class Merging(AtCheckpoints):
    """Keeps merged/ and merged_best/ up to date: on the CPU, `aside` while GPUs go on training."""

    def __init__(self, folder: RunFolder, aside: bool) -> None:
        self.folder, self.aside, self.mergeable = folder, aside, True
        self.pending: tuple[int, Future] | None = None

    def use(self, checkpoint: Checkpoint) -> None:
        self.collect()
        if not self.mergeable or not comm.is_main_process():
            return
        state = {key: value.to("cpu", copy=True) for key, value in checkpoint.model.items()}
        snapshot = dataclasses.replace(checkpoint, model=state)
        thread = ThreadPoolExecutor(1)
        job = thread.submit(self.merge, snapshot)
        thread.shutdown(wait=False)
        self.pending = checkpoint.step, job
        if not self.aside:
            self.collect()

    def merge(self, checkpoint: Checkpoint) -> float:
        model, cfg = checkpoint.detector()
        error = write_merged(model, cfg, checkpoint.image, self.folder.merged)
        if checkpoint.score is not None:  # Validation has found it the best so far.
            write_files(
                self.folder.merged_best, cfg, (self.folder.merged / "model.pth").read_bytes()
            )
        return error

    def before_step(self) -> None:
        if self.pending and self.pending[1].done():
            self.collect()

    def collect(self) -> None:
        if not self.pending:
            return
        (step, job), self.pending = self.pending, None
        try:
            error = self.trainer.results["merge_error"] = job.result()
        except CannotMerge as reason:
            self.mergeable = False
            logger.warning(f"{reason} This run writes no merged/.")
        else:
            logger.info(
                f"Saved and merged step {step}: the stock model's features match to {error:.1e} "
                "(relative)."
            )

    after_train = collect
