"""`train` and `Run`. The command line calls these too."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data.transforms import Augmentation, Transform
from detectron2.engine import HookBase
from detectron2.utils import comm

from .engine.calibration import calibrated
from .engine.fit import fit
from .engine.isolation import isolated
from .engine.rehearsal import rehearse, timed
from .errors import UserError
from .evaluation import score
from .evaluation.page import write_report
from .evaluation.scores import Scores, headline
from .evaluation.spotting import Spotter
from .export import export
from .export.merged import Merging
from .files import require_empty
from .inference.single import Picture, Predictor
from .logs import console_log, log_file, logger
from .modeling.detector import build_detector
from .plan.afterwards import plan_scoring
from .plan.decide import Plan, plan_training
from .plan.request import given_keys, load_config
from .pretrained import load_weights
from .ranks import all_gather
from .runs.folder import RunFolder
from .runs.lock import FolderLock


def train(
    config: str | Path | CfgNode | None = None,
    data: str | Path | None = None,
    output: str | Path | None = None,
    options: Mapping[str, Any] | None = None,
    augmentations: Sequence[Augmentation] = (),
    hooks: Sequence[HookBase] = (),
    resume: bool = False,
    minutes: float | None = None,
) -> "Run":
    """Train a detector, and return its run.

    Args:
        config: a YAML file, a packaged one's name, or a config, which is not changed. With none,
            the recipe is planned from the data and the machine.
        data: a folder of labelled images.
        output: the run folder, in place of OUTPUT_DIR.
        options: config keys and their values, such as {"SOLVER.MAX_ITER": 500}.
        augmentations: applied to each training image after the config's own.
        hooks: run after each step, before its checkpoint.
        resume: go on with the run in the folder, if there is one.
        minutes: fit the schedule to this much time.
    """
    for objects, kinds in ((augmentations, (Augmentation, Transform)), (hooks, (HookBase,))):
        if wrong := [each for each in objects if not isinstance(each, kinds)]:
            raise UserError(f"{wrong[0]!r} is not an object of Detectron2's {kinds[0].__name__}.")
    settings = {**(options or {}), **({} if output is None else {"OUTPUT_DIR": output})}
    overrides = [word for pair in settings.items() for word in pair]
    request = load_config(config, overrides, data)
    given = given_keys(request)
    folder = RunFolder(Path(request.OUTPUT_DIR).expanduser().absolute())
    with isolated(), log_file() as log, FolderLock(folder) as lock:
        plan = plan_training(request, resume, augmentations, minutes, partial(timed, given=given))
        at_end = plan.checkpoint and plan.checkpoint.step == plan.cfg.SOLVER.MAX_ITER
        if at_end and all(all_gather(folder.summary.exists())):
            logger.info("This run has already finished. Raise SOLVER.MAX_ITER to go on.")
        else:
            rehearse(plan, given)
            lock.claim()
            log.open(folder.path)
            fit(plan, hooks, Merging(folder, aside=plan.cfg.MODEL.DEVICE != "cpu"))
        logger.info(what_to_deploy(folder))
    return Run(folder.path)


def what_to_deploy(folder: RunFolder) -> str:
    if not (folder.merged.exists() and folder.summary.exists()):
        return f"Predict with: repadapter predict {folder.path} IMAGES --output DIR"
    summary = json.loads(folder.summary.read_bytes())
    best = summary.get("best")
    if best and best["step"] != summary["steps"] and folder.merged_best.exists():
        last = headline(summary["scores"])
        scores = f"AP {best['AP']:.1f} at step {best['step']}; merged/ has {last:.1f}"
        return f"Deploy {folder.merged_best} ({scores}), not the model_*.pth files."
    return f"Deploy {folder.merged}, not the model_*.pth files, in stock Detectron2."


class Run:
    """A trained model: a run folder, its merged/ or a checkpoint."""

    def __init__(
        self, path: str | Path, device: str | None = None, tile: int | None = None
    ) -> None:
        self.path, self.device, self.tile = Path(path).expanduser().absolute(), device, tile
        if comm.is_main_process() and not self.path.exists():
            raise UserError(f"There is no run at {path}.")

    @property
    def classes(self) -> list[str]:
        """Their names, in the order of `pred_classes`."""
        return list(self._predictor.classes)

    @property
    def threshold(self) -> float:
        """The score from which a detection is worth showing."""
        return self._predictor.threshold

    @property
    def summary(self) -> dict[str, Any]:
        """The content of a finished run's summary.json."""
        if not (file := RunFolder(self.path).summary).exists():
            raise UserError(f"{self.path} is not the folder of a finished run.")
        return json.loads(file.read_bytes())

    def predict(self, image: Picture | Sequence[Picture]) -> Any:
        """`Instances` for a path, a PIL image or an RGB array, and a list of them for a list."""
        if isinstance(image, list | tuple):
            return [self._predictor(each) for each in image]
        return self._predictor(image)  # type: ignore[arg-type]

    def evaluate(
        self,
        data: str | Path | None = None,
        output: str | Path | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Scores:
        """Score the run's validation split, or the folder `data`. The report goes to `output`."""
        settings = {"MODEL.DEVICE": self.device, **(options or {})}
        settings |= {} if self.tile is None else {"INPUT.TILE": self.tile}
        request = load_config(None, [word for pair in settings.items() for word in pair], data)
        if output is not None:
            require_empty(Path(output))
        with isolated(), log_file():
            return assess(
                plan_scoring(request, str(self.path)), None, Path(output) if output else None
            )

    def export(
        self, format: str = "detectron2", output: str | Path | None = None, int8: bool = False
    ) -> Path:
        """Write "detectron2", "onnx", "torchscript" or "torchvision". Returns the folder."""
        with console_log():
            return export(self.path, format, output, device=self.device or "cpu", int8=int8)

    @cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self.path, self.device, self.tile)


def train_config(cfg: CfgNode, resume: bool = False) -> dict[str, Any]:
    """`train`, but the main rank returns the run's summary."""
    run = train(cfg, resume=resume)
    return run.summary if comm.is_main_process() else {}


def score_config(cfg: CfgNode, weights: str = "") -> Scores:
    """Score `weights`, else the last checkpoint in OUTPUT_DIR, else MODEL.WEIGHTS."""
    with isolated(), log_file() as log:
        plan = plan_scoring(load_config(cfg), weights)
        log.open(Path(plan.cfg.OUTPUT_DIR))
        return assess(plan, Path(plan.cfg.OUTPUT_DIR), None)


def assess(plan: Plan, run_folder: Path | None, report: Path | None) -> Scores:
    cfg, model = plan.cfg, build_detector(plan.cfg)
    if plan.checkpoint:
        calibrated(plan.checkpoint, cfg.MODEL.DEVICE, cfg.DATASETS).restore(model)
    elif plan.weights and (missing := load_weights(model, plan.weights, cfg, tuple)):
        raise UserError(f"{cfg.MODEL.WEIGHTS} has no {missing[0]} that fits this config.")
    logger.info(f"Scoring {cfg.MODEL.WEIGHTS}")
    spot = Spotter(model.eval(), cfg)
    outcome = score(cfg, spot, run_folder)
    if outcome and report:
        write_report(report, outcome, spot.mapper.read, Path(cfg.MODEL.WEIGHTS).name)
    return outcome.scores if outcome else {}
