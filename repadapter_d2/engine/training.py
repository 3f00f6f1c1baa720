"""A training run from its config to its summary."""

import itertools
import json
import logging
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng

from .. import pretrained
from ..data import prepare_data
from ..errors import UserError
from ..evaluation import build_evaluator
from ..evaluation.curves import draw_report
from ..export import merged_file
from ..files import write_atomically, write_json
from ..modeling.detector import build_detector, describe, trainable_parameters
from . import planning
from .checkpoints import FORMAT, Checkpoint, RunFolder
from .hooks import Milestones, Progress, StopSignals
from .loader import training_batches
from .logs import LogFile, log_file
from .trainer import Trainer

logger = logging.getLogger(__name__)


def train(cfg: CfgNode, resume: bool = False) -> dict[str, Any]:
    """Train on this rank. The main rank returns the content of the run's summary.json."""
    cfg = cfg.clone()
    # Dead channels of pretrained ResNets have subnormal gradients, which are slow on a CPU.
    torch.set_flush_denormal(True)
    with log_file() as log:
        planning.fit_to_machine(cfg)
        planning.scale_to_devices(cfg)
        folder = RunFolder(cfg.OUTPUT_DIR)
        resumed = checkpoint_to_resume(cfg, folder, resume)
        weights = None if resumed else starting_weights(cfg)
        planning.fit_to_data(cfg, prepare_data(cfg))
        for name in cfg.DATASETS.TEST:  # What scoring lacks must show now, not after training.
            build_evaluator(cfg, name, cfg.OUTPUT_DIR)
        if resumed:
            planning.compare_with_saved(cfg, resumed.cfg)
            if resumed.step > cfg.SOLVER.MAX_ITER:
                raise UserError(f"The run is at step {resumed.step}, past SOLVER.MAX_ITER.")
            if resumed.step == cfg.SOLVER.MAX_ITER and all(
                comm.all_gather(folder.summary.exists())
            ):
                logger.info("This run has already finished. Raise SOLVER.MAX_ITER to go on.")
                return conclude(folder)

        # Offset by the step, or a resumed run would see its first batches again.
        offset = comm.get_rank() + (resumed.step * comm.get_world_size() if resumed else 0)
        seed_all_rng(None if cfg.SEED < 0 else cfg.SEED + offset)
        torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
        model = build_detector(cfg)
        with training_batches(cfg) as batches:
            if resumed:
                resumed.restore(model)
            elif weights:
                stream = (model.preprocess_image(batch).tensor for batch in batches)
                count, norm = max(cfg.TEST.PRECISE_BN.NUM_ITER, 1), cfg.MODEL.TRANSFER.FILTER_NORM
                pretrained.load_weights(
                    model, weights, cfg, lambda: itertools.islice(stream, count), norm
                )
            return run(Trainer(cfg, model, batches, resumed), folder, resumed, log)


def checkpoint_to_resume(cfg: CfgNode, folder: RunFolder, resume: bool) -> Checkpoint | None:
    if any(comm.all_gather(folder.holds_a_run())) and not resume:
        raise UserError(
            f"{folder.path} holds a run. Add --resume to go on with it, or set another OUTPUT_DIR."
        )
    path = folder.last_checkpoint()
    if len(set(comm.all_gather(path and path.name))) > 1:
        raise UserError(f"To resume, every machine must see the same {folder.path}.")
    if path is None:
        if resume:
            logger.info(f"{folder.path} holds no checkpoint, so the run starts from the beginning.")
        return None
    checkpoint = Checkpoint.load(path)
    planning.inherit(cfg, checkpoint.cfg)
    before, now = checkpoint.cfg.SOLVER.REFERENCE_WORLD_SIZE, cfg.SOLVER.REFERENCE_WORLD_SIZE
    if before and now:  # A schedule scaled to other devices counts other steps.
        checkpoint.step = round(checkpoint.step * before / now)
    logger.info(f"Resuming from {path.name}, after step {checkpoint.step}.")
    return checkpoint


def starting_weights(cfg: CfgNode) -> pretrained.Weights | None:
    """Open MODEL.WEIGHTS, and set the preprocessing that it calls for."""
    weights = None
    if cfg.MODEL.WEIGHTS:
        path = pretrained.fetch(cfg.MODEL.WEIGHTS)
        content = pretrained.read_file(path)
        if Checkpoint.recognises(content):
            content = merged_file(*Checkpoint.load(path, content).detector())
        weights = pretrained.find_weights(content, path, cfg)
        pretrained.check_trunk(weights, cfg)
    else:
        logger.warning("MODEL.WEIGHTS is empty, so the backbone starts at random.")
    pretrained.set_preprocessing(cfg, weights)
    return weights


def run(
    trainer: Trainer, folder: RunFolder, resumed: Checkpoint | None, log: LogFile
) -> dict[str, Any]:
    """Everything has been checked; from here on the folder is written to."""
    cfg, model, start = trainer.cfg, trainer.model, resumed.step if resumed else 0
    milestones = Milestones(folder, resumed)
    log.open(folder.path)
    logger.debug(f"Model:\n{model}")
    logger.info(describe(model, cfg))
    precision = str(trainer.solver.dtype or torch.float32).removeprefix("torch.")
    logger.info(
        f"Training {cfg.SOLVER.MAX_ITER} steps of {cfg.SOLVER.IMS_PER_BATCH} images on "
        f"{comm.get_world_size()} x {cfg.MODEL.DEVICE} in {precision}, into {folder.path}"
    )
    trainer.register_hooks([StopSignals(), milestones])
    if comm.is_main_process():
        write_atomically(folder.config, cfg.dump(allow_unicode=True))
        folder.rewind(start)
        trainer.register_hooks([Progress(folder)])
    trainer.train(start, cfg.SOLVER.MAX_ITER)
    if not comm.is_main_process():
        return {}
    draw_report(folder.path / "report.png", folder.read_metrics(), model, trainer.scales)
    summary = {"format": FORMAT, "steps": cfg.SOLVER.MAX_ITER, "seconds": trainer.seconds}
    summary |= {"trainable_parameters": trainable_parameters(model)}
    write_json(
        folder.summary,
        {**summary, "merge_error": milestones.merge_error, "scores": milestones.scores},
    )
    return conclude(folder)


def conclude(folder: RunFolder) -> dict[str, Any]:
    summary = json.loads(folder.summary.read_bytes())
    if summary["merge_error"] is None:
        logger.info(f"Predict with: repadapter predict {folder.path} IMAGES --output DIR")
    else:
        logger.info(
            f"Deploy {folder.merged}, not the model_*.pth checkpoints, in stock Detectron2."
        )
    return summary
