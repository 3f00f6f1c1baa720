"""The training loop."""

import itertools
import math
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import TrainerBase
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from fvcore.nn.precise_bn import get_bn_modules
from torch.nn.parallel import DistributedDataParallel

from ..config.phases import phase_at, training_phases, trains_on_features
from ..data.loader.batches import Batches, to_device
from ..evaluation.filter_changes import pretrained_scales, variances
from ..modeling.box_losses import start_at_frequencies
from ..modeling.detector import build_detector
from ..planner.plan import Plan
from ..pretrained.loading import load_weights
from ..runs.checkpoint import Checkpoint
from ..runs.recalibration import recalibrate_at_step
from ..utils.comm import any_rank, gather
from ..utils.errors import Diverged
from ..utils.heap import keep_freed_memory, return_freed_memory
from ..utils.logs import logger
from ..utils.seeds import reseed
from .feature_cache import FeatureCache
from .solver import Solver

#: Metrics are read from the device, and written, every this many steps and at each checkpoint.
LOG_PERIOD = 20


class Trainer(TrainerBase):
    """Runs training steps and hooks, on CPUs or GPUs.

    Detectron2's `DefaultTrainer` needs CUDA for DDP and AMP, and drops momentum on a resume.
    """

    batches: Iterator[list[dict]]

    def __init__(self, plan: Plan, scale_loss: bool = True) -> None:
        super().__init__()
        cfg, resumed = plan.cfg, plan.checkpoint
        self.cfg, self.data = cfg, Batches(cfg, plan.augmentations)
        self.model = self.parallel = build_starting_model(plan, self.data)
        self.solver = Solver(cfg, self.model, scale_loss)
        self.optimizer = self.solver.optimizer
        self.iter = self.start_iter = resumed.step if resumed else 0
        self.max_iter, self.minutes = cfg.SOLVER.MAX_ITER, plan.minutes
        self.started = time.monotonic() - (resumed.seconds if resumed else 0)
        self.scales, self.starting_variances = pretrained_scales(self.model), variances(self.model)
        if resumed and resumed.pretrained_scales:  # A run that was frozen until now has none.
            self.scales = resumed.pretrained_scales
            self.starting_variances = resumed.starting_variances
        #: The stop signal that this rank has received, and whether any rank has had one.
        self.signal_received, self.stopping = 0, False
        #: Each iteration and its losses, while they are still on the device.
        self.unread_losses: list[tuple[int, dict[str, torch.Tensor]]] = []
        self.feature_cache: FeatureCache | None = None
        if comm.get_world_size() > 1:
            ids = [torch.cuda.current_device()] if self.model.device.type == "cuda" else None
            self.parallel = DistributedDataParallel(
                self.model,
                ids,
                broadcast_buffers=False,
                find_unused_parameters=self.start_iter < cfg.SOLVER.FROZEN_ITERS,
            )
        if resumed:
            self.solver.resume(resumed.solver, min(resumed.step, self.max_iter - 1))
            if len(resumed.rank_statistics) == comm.get_world_size():
                self.model.load_state_dict(resumed.rank_statistics[comm.get_rank()], strict=False)

    @property
    def scheduler(self) -> Any:
        return self.solver.scheduler

    def follow(self, cfg: CfgNode) -> None:
        """Go on under a config that differs only in its length and its phases."""
        self.cfg = self.data.cfg = cfg
        self.max_iter = cfg.SOLVER.MAX_ITER

    def train(self, hook_states: dict[str, Any]) -> None:
        """Restore the hooks' saved states, and run the remaining steps."""
        self.load_state_dict({"iteration": self.iter, "hooks": hook_states})
        logger.debug(f"Starting training from iteration {self.iter}")
        stream = self.data.stream("training", self.iter)
        with stream as self.batches, EventStorage(self.iter) as self.storage, keep_freed_memory():
            try:
                self.before_train()
                while self.iter < self.max_iter:  # A hook may change `max_iter`.
                    self.before_step()
                    self.run_step()
                    self.after_step()
                    self.iter += 1
            finally:
                self.after_train()

    def is_due(self, step: int, period: int) -> bool:
        """Return whether `step` is the last or, with a `period`, a multiple or a phase's end."""
        if step == self.max_iter:
            return True
        ends_a_phase = any(step == phase.end for phase in training_phases(self.cfg))
        return period > 0 and (step % period == 0 or ends_a_phase)

    def checkpoint_is_due(self, step: int) -> bool:
        periods = self.cfg.SOLVER.CHECKPOINT_PERIOD, self.cfg.TEST.EVAL_PERIOD
        return any(self.is_due(step, period) for period in periods)

    def feature_cache_at(self, iteration: int) -> FeatureCache | None:
        """Return the cache of this iteration's phase, if it has one, and free any other."""
        is_frozen = phase_at(self.cfg, iteration).is_frozen
        if self.feature_cache and self.feature_cache.is_frozen != is_frozen:
            self.feature_cache = None
        if not self.feature_cache and trains_on_features(self.cfg, is_frozen):
            self.feature_cache = FeatureCache(self.model, self.cfg, self.data, is_frozen)
        return self.feature_cache

    def run_step(self) -> None:
        # Before the batch, which seeds the step, since a new cache draws random numbers.
        feature_cache = self.feature_cache_at(self.iter)
        start = time.perf_counter()
        batch = next(self.batches)
        data_time = time.perf_counter() - start
        if feature_cache:
            batch = feature_cache.inputs(batch)
        try:
            losses = self.solver.backward(self.parallel, to_device(batch, self.model.device))
        except FloatingPointError as error:  # The RPN's own check
            raise self.divergence_error(self.iter) from error

        self.unread_losses.append((self.iter, losses))
        self.stopping = any_rank(bool(self.signal_received))
        step = self.iter + 1
        # Reading a value makes the host wait for a GPU, so there it is done only for the log.
        is_logged = self.iter == self.start_iter or step % LOG_PERIOD == 0
        if (
            self.cfg.MODEL.DEVICE == "cpu"
            or is_logged
            or self.stopping
            or self.checkpoint_is_due(step)
        ):
            self.read_losses()

        self.storage.put_scalar("lr", self.solver.learning_rate, smoothing_hint=False)
        self.solver.update(self.iter)
        if step < self.max_iter:
            self.solver.scheduler.step()
        self.storage.put_scalars(time=time.perf_counter() - start, data_time=data_time)

    def read_losses(self) -> None:
        """Store the losses since the last call, averaged over the ranks. Raise if any diverged."""
        unread, self.unread_losses = self.unread_losses, []
        table = torch.stack([torch.stack(list(losses.values())) for _, losses in unread]).float()
        if comm.get_world_size() > 1:
            table /= comm.get_world_size()
            dist.all_reduce(table)
        for (iteration, losses), values in zip(unread, table.tolist(), strict=True):
            if not math.isfinite(sum(values)):
                raise self.divergence_error(iteration)
            self.storage.iter = iteration
            named = dict(zip(losses, values, strict=True))
            self.storage.put_scalars(**named, total_loss=sum(values))

    def checkpoint(self, step: int, calibrate: bool) -> Checkpoint:
        """Return the run's state after `step` steps. Every rank must call this."""
        return_freed_memory()  # Saving and merging need more than a step, in other sizes.
        if calibrate:
            with self.solver.autocast():
                recalibrate_at_step(step, self.model, self.data, self.cfg.TEST.PRECISE_BN)
        state = self.model.state_dict()
        if not torch.stack([tensor.isfinite().all() for tensor in state.values()]).all():
            raise self.divergence_error(self.iter)
        statistics = {key: tensor.cpu() for key, tensor in state.items() if ".running_" in key}
        unpooled = not calibrate and comm.get_world_size() > 1
        return Checkpoint(
            model=state,
            cfg=self.cfg,
            step=step,
            solver=self.solver.state_dict(),
            calibrated=calibrate or not get_bn_modules(self.model),
            devices=comm.get_world_size(),
            pretrained_scales=self.scales,
            starting_variances=self.starting_variances,
            seconds=self.seconds,
            rank_statistics=gather(statistics) if unpooled else [],
            minutes=self.minutes,
            hooks=self.state_dict().get("hooks", {}),
        )

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def divergence_error(self, iteration: int) -> Diverged:
        solver = self.cfg.SOLVER
        return Diverged(
            f"Training diverged at step {iteration + 1}, at a learning rate of "
            f"{self.solver.learning_rate:.3g}. No checkpoint holds the broken weights. Try "
            f"SOLVER.BASE_LR {solver.BASE_LR / 4:.3g}, more SOLVER.WARMUP_ITERS (now "
            f"{solver.WARMUP_ITERS}) or SOLVER.CLIP_GRADIENTS.ENABLED True, with --resume or a new "
            "--output."
        )


def build_starting_model(plan: Plan, data: Batches) -> Any:
    """Build the detector, and load the plan's checkpoint or pretrained weights into it."""
    cfg = plan.cfg
    reseed(cfg.SEED, "weights")
    model = build_detector(cfg)

    def backbone_inputs() -> Iterator[torch.Tensor]:
        with data.stream("unfolding") as stream:
            for batch in itertools.islice(stream, max(cfg.TEST.PRECISE_BN.NUM_ITER, 1)):
                yield model.preprocess_image(batch).tensor

    if plan.checkpoint:
        plan.checkpoint.restore(model)
        return model
    if cfg.MODEL.ROI_BOX_HEAD.FREQUENCY_BIAS:  # Pretrained outputs then replace their own.
        start_at_frequencies(model, data.class_counts())
    if plan.weights:
        load_weights(model, plan.weights, cfg, backbone_inputs, cfg.MODEL.TRANSFER.FILTER_NORM)
    return model
