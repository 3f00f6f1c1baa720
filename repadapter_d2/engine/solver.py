"""One optimisation step: precision, optimizer and schedule."""

import contextlib
from collections import defaultdict
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.solver import LRMultiplier, WarmupParamScheduler, build_lr_scheduler
from fvcore.common.param_scheduler import CompositeParamScheduler, CosineParamScheduler
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..config.nodes import with_overrides
from ..config.phases import training_phases
from ..methods import build_method
from ..modeling.builders import find_resnet
from ..utils.errors import UserError
from .muon import Muon

#: The layers whose outputs are predictions. Muon suits only hidden ones.
LAST_LAYERS = (
    "objectness_logits",
    "anchor_deltas",
    "cls_score",
    "bbox_pred",
    "predictor",
    "lowres",
)


def autocast_dtype(cfg: CfgNode) -> torch.dtype | None:
    """Return the dtype that SOLVER.AMP.ENABLED means on this device, or None for float32."""
    if not cfg.SOLVER.AMP.ENABLED:
        return None
    if cfg.MODEL.DEVICE == "cpu":
        # Emulated bfloat16 is far slower than float32.
        return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else None
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native else torch.float16


def with_scaled_decay(cfg: CfgNode) -> CfgNode:
    """Move the steps at which the learning rate drops, if the time budget changed the length."""
    solver = cfg.SOLVER
    lengths = [length for _, length, *_ in solver.LENGTHS]
    if solver.MAX_ITER not in lengths[1:]:
        return cfg
    scaled = {round(step * solver.MAX_ITER / lengths[0]) for step in solver.STEPS}
    steps = sorted(step for step in scaled if 0 < step < solver.MAX_ITER)
    return with_overrides(cfg, {"SOLVER.STEPS": tuple(steps)})


def build_scheduler(cfg: CfgNode, optimizer: torch.optim.Optimizer) -> Any:
    """Build Detectron2's schedule or, for a cosine over two phases, one cosine for each."""
    solver, phases = cfg.SOLVER, training_phases(cfg)
    if len(phases) == 1 or solver.LR_SCHEDULER_NAME != "WarmupCosineLR":
        return build_lr_scheduler(with_scaled_decay(cfg), optimizer)
    cosines = [
        WarmupParamScheduler(
            CosineParamScheduler(phase.peak, 0),
            solver.WARMUP_FACTOR,
            min(solver.WARMUP_ITERS / (phase.end - phase.start), 0.1),
            solver.WARMUP_METHOD,
        )
        for phase in phases
    ]
    total = solver.MAX_ITER
    lengths = [phase.end / total - phase.start / total for phase in phases]
    return LRMultiplier(
        optimizer, CompositeParamScheduler(cosines, lengths, ["rescaled"] * len(phases)), total
    )


class Solver:
    """Turns a model's losses into an update of its parameters.

    In float16 the loss scaler skips the first updates. A dry run, which must try the optimizer,
    turns it off with `scale_loss`.
    """

    def __init__(self, cfg: CfgNode, model: nn.Module, scale_loss: bool = True) -> None:
        self.method, self.resnet = build_method(cfg), find_resnet(model)[1]
        self.device_type = torch.device(cfg.MODEL.DEVICE).type
        self.dtype = autocast_dtype(cfg)
        scale_loss = scale_loss and self.dtype == torch.float16
        self.scaler = torch.amp.GradScaler(self.device_type, enabled=scale_loss)
        self.optimizer = self._build_optimizer(cfg.SOLVER, model)
        self.parts = cfg.SOLVER.ACCUMULATE
        self.clipping = cfg.SOLVER.CLIP_GRADIENTS
        if self.clipping.CLIP_TYPE not in ("value", "norm"):
            raise UserError("SOLVER.CLIP_GRADIENTS.CLIP_TYPE must be value or norm.")
        self.scheduler = build_scheduler(cfg, self.optimizer)

    def _build_optimizer(self, solver: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
        """Build the optimizer, with a few parameter groups where Detectron2 has one per tensor."""
        kinds = defaultdict(list)
        in_resnet = set(self.resnet.modules())
        for path, module in model.named_modules():
            is_hidden = module not in in_resnet and not path.endswith(LAST_LAYERS)
            is_norm = isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm | nn.GroupNorm)
            for name, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad:
                    if solver.OPTIMIZER == "Muon" and is_hidden and parameter.dim() > 1:
                        kind = "hidden"
                    elif is_norm:
                        kind = "norm"
                    else:
                        kind = "bias" if name == "bias" else "weight"
                    kinds[module in in_resnet, kind].append(parameter)
        decays = {"norm": solver.WEIGHT_DECAY_NORM, "bias": solver.WEIGHT_DECAY_BIAS}
        groups = []
        for (backbone, kind), parameters in sorted(kinds.items(), key=lambda item: item[0]):
            lr = solver.BASE_LR * (solver.BIAS_LR_FACTOR if kind == "bias" else 1)
            decay = solver.WEIGHT_DECAY if decays.get(kind) is None else decays[kind]
            if backbone:
                lr *= solver.BACKBONE_LR_FACTOR * self.method.rate_factor
                decay *= self.method.weight_decay
            settings = {"lr": lr, "weight_decay": decay, "muon": kind == "hidden"}
            groups.append({"params": parameters, **settings})
        # On CPU, foreach is only a loop. On CUDA, fused SGD mishandles a first step that the
        # gradient scaler skips.
        speed: dict[str, Any] = {"fused": True} if self.device_type == "cpu" else {"foreach": True}
        if solver.OPTIMIZER == "SGD":
            return torch.optim.SGD(
                groups, momentum=solver.MOMENTUM, nesterov=solver.NESTEROV, **speed
            )
        if solver.OPTIMIZER == "AdamW":
            return torch.optim.AdamW(groups, **speed)
        if solver.OPTIMIZER == "Muon":
            return Muon(groups, self.dtype or torch.float32, **speed)
        raise UserError(f"SOLVER.OPTIMIZER is {solver.OPTIMIZER!r}; choose SGD, AdamW or Muon.")

    @property
    def learning_rate(self) -> float:
        """The heads' learning rate for the coming step."""
        return next(g["lr"] for g in self.optimizer.param_groups if g["params"][0].dim() > 1)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device_type, self.dtype, enabled=self.dtype is not None)

    def backward(self, model: nn.Module, batch: list[dict]) -> dict[str, Tensor]:
        """Compute the gradients, and return the named losses."""
        self.optimizer.zero_grad()
        totals: dict[str, Any] = defaultdict(float)
        size = len(batch) // self.parts
        for start in range(0, len(batch), size):
            # Ranks exchange their gradients once, after the last part.
            skip_sync = isinstance(model, DistributedDataParallel) and start + size < len(batch)
            with model.no_sync() if skip_sync else contextlib.nullcontext():  # type: ignore[operator]
                with self.autocast():
                    losses = model(batch[start : start + size])
                losses.update(self.method.penalties(self.resnet))
                self.scaler.scale(torch.stack(list(losses.values())).sum() / self.parts).backward()
            for name, loss in losses.items():
                totals[name] += loss.detach() / self.parts
        return totals

    def update(self, step: int) -> None:
        """Clip the gradients, and update all parameters but those that the method skips now."""
        for parameter in self.method.resting(self.resnet, step):
            parameter.grad = None
        if self.clipping.ENABLED:
            self._clip_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def _clip_gradients(self) -> None:
        """Clip each tensor by itself, like Detectron2, whose code fails on a missing gradient."""
        self.scaler.unscale_(self.optimizer)
        groups, limit = self.optimizer.param_groups, self.clipping.CLIP_VALUE
        for parameter in (p for group in groups for p in group["params"] if p.grad is not None):
            if self.clipping.CLIP_TYPE == "value":
                nn.utils.clip_grad_value_(parameter, limit)
            else:
                nn.utils.clip_grad_norm_(parameter, limit, self.clipping.NORM_TYPE)

    def state_dict(self) -> dict[str, Any]:
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler, "scaler": self.scaler}
        return {name: part.state_dict() for name, part in parts.items()}

    def resume(self, state: dict[str, Any], step: int) -> None:
        """Restore momentum and the loss scale. Learning rates follow the current config."""
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict(
            {"state": state["optimizer"]["state"], "param_groups": groups}
        )
        # Another device may have had another memory layout, which a fused step would misread.
        for parameter, saved in self.optimizer.state.items():
            for name, value in saved.items():
                if torch.is_tensor(value) and value.dim() == 4:
                    saved[name] = torch.empty_like(parameter).copy_(value)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        self._set_learning_rates(step)

    def reschedule(self, cfg: CfgNode, step: int) -> None:
        """Switch to the learning rate schedule of `cfg`, at `step`."""
        self.scheduler = build_scheduler(cfg, self.optimizer)
        self._set_learning_rates(step)

    def _set_learning_rates(self, step: int) -> None:
        self.scheduler.last_epoch = step - 1
        self.scheduler.step()
