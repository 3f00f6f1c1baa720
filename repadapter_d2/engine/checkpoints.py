"""The checkpoint format and the run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..errors import UserError
from ..files import serialised, write_atomically
from ..modeling.detector import build_detector
from ..pretrained import read_file
from .configuration import stored_config
from .planning import as_builtins, fit_to_machine

FORMAT = 1


@dataclass
class Checkpoint:
    """All that resuming or exporting needs, as tensors and builtins."""

    model: dict[str, Tensor]
    cfg: CfgNode
    #: Steps done.
    step: int
    #: The optimizer's, scheduler's and scaler's state.
    solver: dict[str, Any]
    #: A training image, (3, H, W) uint8 in the model's channel order, to verify exports on.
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

    def save(self, path: Path) -> None:
        names = ("image", "calibrated", "devices", "pretrained_scales", "seconds", "score")
        ours = {"format": FORMAT, "config": as_builtins(self.cfg)}
        ours |= {name: getattr(self, name) for name in names}
        content = {"model": self.model, "iteration": self.step - 1, **self.solver}
        write_atomically(path, serialised({**content, "repadapter_run": ours}))

    @staticmethod
    def recognises(content: Any) -> bool:
        return isinstance(content, dict) and "repadapter_run" in content

    @classmethod
    def load(cls, path: Path, content: Any = None) -> "Checkpoint":
        content = read_file(path) if content is None else content
        if not cls.recognises(content):
            raise UserError(f"{path} is not a training checkpoint of this package.")
        ours = dict(content["repadapter_run"])
        if (version := ours.pop("format")) > FORMAT:
            raise UserError(f"{path} has format {version}: upgrade repadapter_d2 to open it.")
        cfg = stored_config(ours.pop("config"))
        solver = {name: content[name] for name in ("optimizer", "scheduler", "scaler")}
        return cls(content["model"], cfg, content["iteration"] + 1, solver, **ours)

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
        cfg = self.cfg.clone()
        cfg.MODEL.DEVICE = device
        cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = False
        fit_to_machine(cfg)
        model = build_detector(cfg)
        self.restore(model)
        return model.eval(), cfg


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.json"
        self.merged = self.path / "merged"
        self.best = self.path / "model_best.pth"
        self.final = self.path / "model_final.pth"
        #: Written last, so it marks a finished run.
        self.summary = self.path / "summary.json"
        self._tag = self.path / "last_checkpoint"

    def holds_a_run(self) -> bool:
        files = (self.config, self.metrics, self.merged, self._tag, *self.path.glob("model_*.pth"))
        return any(file.exists() for file in files)

    def last_checkpoint(self) -> Path | None:
        if self._tag.exists():
            path = self.path / self._tag.read_text().strip()
            if not path.is_file():
                raise UserError(f"{self._tag} names {path.name}, which is missing.")
            return path
        # A kill can fall between the first checkpoint and its tag.
        return self.final if self.final.exists() else max(self._periodic(), default=None)

    def add(self, checkpoint: Checkpoint) -> Path:
        """Save and tag a checkpoint, and only then delete the oldest."""
        solver = checkpoint.cfg.SOLVER
        periodic = self.path / f"model_{checkpoint.step - 1:07d}.pth"
        path = self.final if checkpoint.step == solver.MAX_ITER else periodic
        checkpoint.save(path)
        write_atomically(self._tag, path.name)
        if solver.KEEP_CHECKPOINTS > 0:
            by_age = sorted(self._periodic(), key=lambda file: (file == path, file.stat().st_mtime))
            for old in by_age[: -solver.KEEP_CHECKPOINTS]:
                old.unlink()
        return path

    def read_metrics(self) -> list[dict[str, float]]:
        """The rows of metrics.json, less a last line that a kill cut short."""
        lines = self.metrics.read_text().split("\n")[:-1] if self.metrics.exists() else []
        return [json.loads(line) for line in lines]

    def rewind(self, step: int) -> None:
        """Forget what was recorded after `step`, where training starts again."""
        rows = [row for row in self.read_metrics() if row["iteration"] < step]
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))
        self.summary.unlink(missing_ok=True)

    def _periodic(self) -> list[Path]:
        return list(self.path.glob("model_" + "[0-9]" * 7 + ".pth"))
