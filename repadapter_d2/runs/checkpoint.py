"""The checkpoint format.

Format 2 has no training image, which format 1 had, and adds the fields after `score`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..config import as_builtins, derived, stored_config, thawed
from ..errors import UserError
from ..files import serialised, write_atomically
from ..modeling.detector import available, build_detector
from ..pretrained import read_file
from ..scenes import draw_scene

FORMAT = 2
#: The fields that are saved under "repadapter_run" as they are.
RECORDED = ["calibrated", "devices", "pretrained_scales", "seconds", "score"]
RECORDED += ["rank_statistics", "hooks", "threshold"]


def on_cpu(content: Any) -> Any:
    """So that a plain `torch.load` opens the file on any machine."""
    if isinstance(content, dict):
        return {key: on_cpu(value) for key, value in content.items()}
    if type(content) in (list, tuple):
        return type(content)(map(on_cpu, content))
    return content.cpu() if isinstance(content, Tensor) else content


def probe_image() -> Tensor:
    """A generated scene, (3, H, W) uint8, to verify exports on."""
    return torch.from_numpy(draw_scene(np.random.default_rng(0), 128)[0]).permute(2, 0, 1)


@dataclass
class Checkpoint:
    """All that resuming or exporting needs, as tensors and builtins."""

    model: dict[str, Tensor]
    cfg: CfgNode
    #: Steps done.
    step: int
    #: The optimizer's, scheduler's and scaler's state.
    solver: dict[str, Any]
    #: `probe_image()`. It is not saved.
    image: Tensor
    #: Whether the BN statistics were recalibrated after the last step.
    calibrated: bool
    #: How many devices shared each step's images.
    devices: int
    #: Each Rep-Adapter layer's γ/σ before training.
    pretrained_scales: dict[str, Tensor]
    #: Time spent on the run so far.
    seconds: float
    #: The validation AP, in model_best.pth.
    score: float | None = None
    #: Each rank's own running statistics, where a stop came before they were pooled.
    rank_statistics: list[dict[str, Tensor]] = field(default_factory=list)
    #: The `state_dict` of each hook that has one.
    hooks: dict[str, Any] = field(default_factory=dict)

    #: The score at which its validation had the best F1.
    threshold: float | None = None

    def save(self, path: Path) -> None:
        ours = {"format": FORMAT, "config": as_builtins(self.cfg)}
        ours |= {name: getattr(self, name) for name in RECORDED}
        content = {"model": self.model, "iteration": self.step - 1, **self.solver}
        write_atomically(path, serialised(on_cpu({**content, "repadapter_run": ours})))

    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, dict) and "repadapter_run" in content

    @classmethod
    def load(cls, path: Path, content: Any = None) -> "Checkpoint":
        content = read_file(path) if content is None else content
        if not cls.recognises(content):
            raise UserError(f"{path} is not a training checkpoint of this package.")
        ours = content["repadapter_run"]
        if ours["format"] > FORMAT:
            raise UserError(
                f"{path} has format {ours['format']}: upgrade repadapter_d2 to open it."
            )
        cfg, step = stored_config(ours["config"]), content["iteration"] + 1
        solver = {name: content[name] for name in ("optimizer", "scheduler", "scaler")}
        recorded = {name: ours[name] for name in RECORDED if name in ours}
        return cls(content["model"], cfg, step, solver, probe_image(), **recorded)

    def restore(self, model: torch.nn.Module) -> None:
        # Whether a FrozenBN counts batches depends on the version of Detectron2.
        own, counter = model.state_dict(), "num_batches_tracked"
        state = {
            key: value for key, value in self.model.items() if key in own or counter not in key
        }
        try:
            model.load_state_dict({k: v for k, v in own.items() if counter in k} | state)
        except RuntimeError as error:
            raise UserError(f"The config does not fit the checkpoint. {error}") from error

    def detector(self, device: str | None = "cpu") -> tuple[Any, CfgNode]:
        """The trained model with its branches apart, in evaluation mode, and its config."""
        device = available(device)
        changes = {"MODEL.DEVICE": device, "MODEL.TRANSFER.REP_ADAPTER.FUSE": False}
        changes["TEST.THRESHOLD"] = self.cfg.TEST.THRESHOLD or self.threshold or 0.0
        cfg = derived(self.cfg, changes)
        model = build_detector(cfg)
        self.restore(model)
        return model.eval(), thawed(cfg)
