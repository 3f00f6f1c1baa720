"""A training run, from its plan to its summary."""

from collections.abc import Sequence

import torch
from detectron2.engine import HookBase
from detectron2.utils import comm

from ..evaluation.curves import draw_report
from ..evaluation.page import write_report
from ..files import write_atomically, write_json
from ..logs import logger
from ..modeling.detector import describe, trainable_parameters
from ..plan.decide import Plan
from ..runs.folder import RunFolder
from .hooks.normaliser import LossNormaliser
from .hooks.pacing import Pacing
from .hooks.preview import Preview
from .hooks.progress import Progress
from .hooks.saving import Saving
from .hooks.signals import StopSignals
from .hooks.validation import Validation
from .loop import Trainer

SUMMARY_FORMAT = 1


def fit(plan: Plan, hooks: Sequence[HookBase], merging: HookBase) -> None:
    """Train on this rank. `hooks` run right after each step, and `merging` after each save."""
    cfg, folder = plan.cfg, RunFolder(plan.cfg.OUTPUT_DIR)
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    trainer = Trainer(plan)
    logger.debug(f"Model:\n{trainer.model}")
    logger.info(describe(trainer.model, cfg))
    precision = str(trainer.solver.dtype or torch.float32).removeprefix("torch.")
    logger.info(
        f"Training {cfg.SOLVER.MAX_ITER} steps of {cfg.SOLVER.IMS_PER_BATCH} images on "
        f"{comm.get_world_size()} x {cfg.MODEL.DEVICE} in {precision}, into {folder.path}"
    )
    saving = Saving(folder, (cfg.SOLVER.CHECKPOINT_PERIOD, cfg.TEST.EVAL_PERIOD))
    validation = Validation(folder, cfg.TEST.EVAL_PERIOD, cfg.SOLVER.PATIENCE)
    trainer.register_hooks([StopSignals(), LossNormaliser(), Pacing(folder, plan.deadline)])
    trainer.register_hooks([*hooks, saving, validation, merging])
    if comm.is_main_process():
        write_atomically(folder.config, cfg.dump(allow_unicode=True))
        folder.rewind(trainer.start_iter)
        trainer.register_hooks([Progress(folder.metrics), Preview(folder.path / "batch.jpg")])
    trainer.train()
    if comm.is_main_process():
        draw_report(
            folder.path / "report.png", folder.read_metrics(), trainer.model, trainer.scales
        )
        if validation.outcome:
            read = trainer.data.mapper.read
            write_report(
                folder.path, validation.outcome, read, f"{folder.path.name}, step {trainer.iter}"
            )
            trainer.results["best"] = {"step": validation.best_step, "AP": validation.best}
        summary = {"format": SUMMARY_FORMAT, "steps": trainer.max_iter, "seconds": trainer.seconds}
        summary["trainable_parameters"] = trainable_parameters(trainer.model)
        write_json(folder.summary, summary | trainer.results)
    comm.synchronize()
