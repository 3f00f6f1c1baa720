"""Share a config's batch among the devices that train."""

from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer

from ..utils.errors import UserError


def scaled_to_devices(cfg: CfgNode, devices: int) -> CfgNode:
    """Apply SOLVER.REFERENCE_WORLD_SIZE: keep the images per device, and scale the schedule."""
    if cfg.SOLVER.REFERENCE_WORLD_SIZE in (0, devices):
        return cfg
    check_batch_size(cfg, cfg.SOLVER.REFERENCE_WORLD_SIZE)
    return DefaultTrainer.auto_scale_workers(cfg, devices)


def check_batch_size(cfg: CfgNode, devices: int) -> None:
    """Refuse a batch that the devices, or SOLVER.ACCUMULATE, cannot share evenly."""
    solver = cfg.SOLVER
    if solver.IMS_PER_BATCH % devices:
        message = (
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH} cannot be shared by {devices} device(s)."
        )
        if solver.REFERENCE_WORLD_SIZE:
            message += " Set SOLVER.REFERENCE_WORLD_SIZE 0 to use the solver's keys as typed."
        raise UserError(message)
    if solver.IMS_PER_BATCH // devices % solver.ACCUMULATE:
        raise UserError(
            f"SOLVER.ACCUMULATE {solver.ACCUMULATE} must divide each device's part of "
            f"SOLVER.IMS_PER_BATCH {solver.IMS_PER_BATCH}."
        )
