"""The rules that fill a device and keep it fed: the batch size and the loader's workers."""

import math

from detectron2.config import CfgNode

from ..config.dependent_keys import largest_size
from ..config.nodes import with_overrides
from ..config.phases import SECOND_PHASE_PEAK, phase_at
from .budget import expected_steps
from .facts import Facts
from .machine import SHARED_MEMORY
from .model_rules import has_narrow_heads, starts_frozen
from .recipe import NO_CHOICE, Choice

#: The images per GPU that are tried, in this order.
BATCH_SIZES = (16, 8, 4, 2, 1)
#: A batch of over 2 images per device must leave this many steps in an epoch, and in the run.
MIN_STEPS_PER_EPOCH, MIN_STEPS = 5, 500
#: The learning rate of the CPU's recipes, which their heads keep on a GPU.
NARROW_HEADS_LR = 0.003
MAX_WORKERS = 8
#: A worker's batches in shared memory: two that wait, and the one in use.
BATCHES_PER_WORKER = 3


def with_usual_batch(facts: Facts, cfg: CfgNode) -> CfgNode:
    """Return the config with the batch size that holds unless a GPU's memory allows another."""
    if facts.user.has_config_file or facts.user_sets("SOLVER.IMS_PER_BATCH"):
        return cfg
    batch = whole_batch(facts, cfg, 4 if starts_frozen(facts, cfg) else 2)
    return with_overrides(cfg, {"SOLVER.IMS_PER_BATCH": batch})


def whole_batch(facts: Facts, cfg: CfgNode, images_per_device: int) -> int:
    # SOLVER.ACCUMULATE splits the batch to save memory, so it enlarges it only if it must.
    parts = cfg.SOLVER.ACCUMULATE
    return max(images_per_device // parts, 1) * parts * facts.machine.devices


def batch_sizes_to_try(facts: Facts, cfg: CfgNode) -> list[int]:
    """Return the images per GPU that leave enough steps, largest first, if the plan may choose."""
    is_fixed = facts.user.has_config_file or facts.user_sets("SOLVER.IMS_PER_BATCH")
    if facts.on_cpu or is_fixed or cfg.MODEL.RESNETS.NORM == "BN":
        return []
    images = facts.training_images(cfg)
    limit = images / MIN_STEPS_PER_EPOCH
    if facts.measurements:
        cfg = with_usual_batch(facts, cfg)
        steps = expected_steps(facts, cfg, measurement=0)
        limit = min(limit, steps * cfg.SOLVER.IMS_PER_BATCH / MIN_STEPS)
    elif not cfg.SOLVER.MAX_ITER:
        limit = min(limit, cfg.SOLVER.EPOCHS * images / MIN_STEPS)
    return [size for size in BATCH_SIZES if size <= max(limit / facts.machine.devices, 2)]


def choose_batch_size(facts: Facts, cfg: CfgNode) -> Choice:
    """On a GPU, take the largest batch that fits and leaves enough steps, and its learning rate."""
    usual = with_usual_batch(facts, cfg).SOLVER.IMS_PER_BATCH
    batch, learning_rate, reason = usual, cfg.SOLVER.BASE_LR, ""
    if has_narrow_heads(facts.earlier) and not facts.on_cpu:
        learning_rate = NARROW_HEADS_LR
    if cfg.SOLVER.AUTO_PHASES and not phase_at(cfg, 0).is_frozen:  # It is a second phase by itself.
        learning_rate *= SECOND_PHASE_PEAK
    if facts.largest_batch:
        batch = whole_batch(facts, cfg, facts.largest_batch)
        # SGD's learning rate is proportional to the batch size, and an adaptive one's to its root.
        growth = batch / usual
        learning_rate *= growth if cfg.SOLVER.OPTIMIZER == "SGD" else math.sqrt(growth)
        is_full = facts.largest_batch < batch_sizes_to_try(facts, cfg)[0]
        cause = "the most that fits in memory" if is_full else "which leaves enough steps"
        reason = (
            f"{batch // facts.machine.devices} images per device, {cause}, at a learning rate of "
            f"{learning_rate:.2g}"
        )
    elif cfg.MODEL.RESNETS.NORM == "BN" and not facts.on_cpu:
        reason = "2 images per device, over which the paper takes batch statistics"
    settings = {"SOLVER.IMS_PER_BATCH": batch, "SOLVER.BASE_LR": learning_rate}
    return Choice(settings, "Batch" if reason else "", reason)


def choose_workers(facts: Facts, cfg: CfgNode) -> Choice:
    """Take as many loader workers as the cores and the shared memory allow.

    A config file's number is only ever lowered, and so is a CPU's, whose cores also train.
    """
    machine, keys = facts.machine, cfg.INPUT
    if facts.user_sets("DATALOADER.NUM_WORKERS"):
        return NO_CHOICE
    may_raise = not (facts.user.has_config_file or facts.on_cpu)
    wanted = MAX_WORKERS if may_raise else cfg.DATALOADER.NUM_WORKERS
    workers = min(wanted, max(machine.cores // machine.local_devices - 1, 1))
    cause = f"for {machine.cores} cores"

    pixels = (largest_size(keys.MIN_SIZE_TRAIN) or keys.MAX_SIZE_TRAIN) * keys.MAX_SIZE_TRAIN
    image_bytes = 3 * pixels * (1 + keys.SCALE_JITTER) ** 2
    images = cfg.SOLVER.IMS_PER_BATCH / machine.devices * machine.local_devices
    if (room := machine.shared_memory / (BATCHES_PER_WORKER * images * image_bytes)) < workers:
        workers, megabytes = int(room), int(machine.shared_memory) >> 20
        cause = f"as {SHARED_MEMORY} has only {megabytes} MB (Docker's --shm-size raises it)"
    if workers == cfg.DATALOADER.NUM_WORKERS:
        return NO_CHOICE
    reason = f"{workers} to load images, per device, {cause}"
    return Choice({"DATALOADER.NUM_WORKERS": workers}, "Workers", reason)
