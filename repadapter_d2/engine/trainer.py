"""The training loop."""

import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from fvcore.nn.precise_bn import get_bn_modules
from torch.nn.parallel import DistributedDataParallel

from ..errors import UserError
from ..evaluation.curves import pretrained_scales
from .calibration import recalibrate
from .checkpoints import Checkpoint
from .solver import Solver


class Diverged(UserError):
    """The loss or the weights stopped being finite."""


class Trainer(TrainerBase):
    """Stands in for `DefaultTrainer`, whose DDP and AMP need CUDA and which drops momentum."""

    def __init__(
        self, cfg: CfgNode, model: Any, batches: Iterator[list[dict]], resumed: Checkpoint | None
    ) -> None:
        super().__init__()
        self.cfg, self.model, self.batches = cfg, model, batches
        self.solver = Solver(cfg, model)
        self.started = time.monotonic() - (resumed.seconds if resumed else 0)
        self.image = resumed.image if resumed else next(batches)[0]["image"].clone()
        self.scales = resumed.pretrained_scales if resumed else pretrained_scales(model)
        #: The stop signal that this rank has received, and whether any rank has had one.
        self.signal_received, self.stopping = 0, False
        self.parallel = model
        if comm.get_world_size() > 1:
            ids = [torch.cuda.current_device()] if model.device.type == "cuda" else None
            self.parallel = DistributedDataParallel(model, ids, broadcast_buffers=False)
        if resumed:
            self.solver.resume(resumed.solver, min(resumed.step, cfg.SOLVER.MAX_ITER - 1))

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(self.batches)
        data_time = time.perf_counter() - start
        try:
            losses = self.solver.backward(self.parallel, batch)
        except FloatingPointError as error:  # The RPN's own check
            raise self.diverged() from error

        # One exchange a step: the losses, and whether any rank was told to stop.
        shared = torch.stack([loss.detach().float() for loss in losses.values()])
        shared = torch.cat(
            [shared / comm.get_world_size(), shared.new_tensor([self.signal_received])]
        )
        if comm.get_world_size() > 1:
            dist.all_reduce(shared)
        *values, signals = shared.tolist()
        if not shared.isfinite().all():
            raise self.diverged()
        self.stopping = bool(signals)

        self.storage.put_scalar("lr", self.solver.rate, smoothing_hint=False)
        self.solver.update(self.iter)
        if self.iter + 1 < self.max_iter:
            self.solver.scheduler.step()
        self.storage.put_scalars(**dict(zip(losses, values, strict=True)), total_loss=sum(values))
        self.storage.put_scalars(time=time.perf_counter() - start, data_time=data_time)

    def checkpoint(self, step: int, calibrate: bool) -> Checkpoint:
        """The run's state after `step` steps. Every rank must call this."""
        precise = self.cfg.TEST.PRECISE_BN
        with self.solver.autocast():
            recalibrate(
                self.model, self.batches, precise.NUM_ITER * (precise.ENABLED and calibrate)
            )
        state = self.model.state_dict()
        if not all(tensor.isfinite().all() for tensor in state.values()):
            raise self.diverged()
        return Checkpoint(
            model=state,
            cfg=self.cfg,
            step=step,
            solver=self.solver.state_dict(),
            image=self.image,
            calibrated=calibrate or not get_bn_modules(self.model),
            devices=comm.get_world_size(),
            pretrained_scales=self.scales,
            seconds=self.seconds,
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def diverged(self) -> Diverged:
        solver = self.cfg.SOLVER
        return Diverged(
            f"Training diverged at step {self.iter + 1}, at a learning rate of "
            f"{self.solver.rate:.3g}. No checkpoint holds the broken weights. Try SOLVER.BASE_LR "
            f"{solver.BASE_LR / 4:.3g}, more SOLVER.WARMUP_ITERS (now {solver.WARMUP_ITERS}) or "
            "SOLVER.CLIP_GRADIENTS.ENABLED True, with --resume or a new OUTPUT_DIR."
        )
