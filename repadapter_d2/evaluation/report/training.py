"""The report's section on training: the plan, the curves, and whether to train for longer."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode

from ..scores import TITLES
from .charts import Chart, line_chart

#: AP counts as rising if the last validation beat all earlier ones by this much.
MIN_AP_GAIN = 0.5


@dataclass(frozen=True)
class TrainingProgress:
    """A run's config and metrics so far, and the charts and texts that the page makes of them."""

    folder: Path
    cfg: CfgNode
    #: The rows of metrics.json.
    metrics: list[dict[str, float]]
    step: int
    #: None once training has ended or been stopped.
    seconds_left: float | None = None

    def curve(self, key: str) -> list[tuple[int, float]]:
        """Return a metric's value after each step that has one."""
        values = {int(row["iteration"]) + 1: row[key] for row in self.metrics if key in row}
        return list(values.items())

    @property
    def ap_curves(self) -> dict[str, list[tuple[int, float]]]:
        """The validation AP of each task that has one. The main task comes last."""
        curves = {f"{title} AP": self.curve(f"{task}/AP") for task, title in TITLES.items()}
        return {name: curve for name, curve in curves.items() if curve}

    @property
    def validations(self) -> list[tuple[int, float]]:
        """The step and the main AP of each validation."""
        return next(reversed(self.ap_curves.values()), [])

    @property
    def charts(self) -> list[Chart]:
        steps = self.cfg.SOLVER.MAX_ITER
        return [
            line_chart("Training loss", "step", {"total loss": self.curve("total_loss")}, steps),
            line_chart("Validation AP", "step", dict(self.ap_curves), steps),
        ]

    @property
    def plan(self) -> dict[str, str]:
        """The run's main settings, by their names in words."""
        cfg, solver, model = self.cfg, self.cfg.SOLVER, self.cfg.MODEL
        detector = model.META_ARCHITECTURE
        if detector == "GeneralizedRCNN":
            detector = "Mask R-CNN" if model.MASK_ON else "Faster R-CNN"
            detector = "Keypoint R-CNN" if model.KEYPOINT_ON else detector
        size = f"{cfg.INPUT.MIN_SIZE_TEST} px on the short side, at most {cfg.INPUT.MAX_SIZE_TEST}"
        if cfg.INPUT.TILE:
            size += f", from tiles of {cfg.INPUT.TILE} px"
        return {
            "Detector": f"{detector}, ResNet-{model.RESNETS.DEPTH}",
            "Starting weights": model.WEIGHTS or "random",
            "Transfer method": model.TRANSFER.METHOD,
            "Image size": size,
            "Schedule": f"{solver.MAX_ITER} steps of {solver.IMS_PER_BATCH} images",
            "Optimizer": f"{solver.OPTIMIZER}, learning rate {solver.BASE_LR:.3g}",
            "Device": model.DEVICE,
        }

    @property
    def time_left(self) -> str:
        hours, minutes = divmod(math.ceil((self.seconds_left or 0) / 60), 60)
        return f"{hours} h {minutes} min" if hours else f"{minutes} min"

    @property
    def is_rising(self) -> bool | None:
        """Whether AP rose to the last validation, or None if there were too few to tell."""
        aps = [ap for _, ap in self.validations]
        return aps[-1] >= max(aps[:-1]) + MIN_AP_GAIN if len(aps) > 1 else None

    @property
    def trend(self) -> str:
        """Say in words whether AP was still rising."""
        if self.is_rising is None:
            return "With fewer than two validations, it is not known whether AP was still rising."
        *earlier, (last_step, last_ap) = self.validations
        step, ap = max(earlier, key=lambda validation: validation[1])
        change = f"{ap:.1f} at step {step} and {last_ap:.1f} at step {last_step}"
        if self.is_rising:
            return f"AP was still rising when training ended: it was {change}."
        return f"AP had stopped rising when training ended: it was {change}."

    @property
    def command_to_resume(self) -> str:
        config = shlex.quote(str(self.folder / "config.yaml"))
        return f"repadapter train --config-file {config} --resume"

    @property
    def command_to_train_longer(self) -> str:
        """The command that resumes a finished run for as many steps again."""
        return f"{self.command_to_resume} SOLVER.MAX_ITER {2 * self.step}"
