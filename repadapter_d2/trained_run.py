"""`Run`: predict with a trained model, score it and export it."""

import html
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from detectron2.utils import comm

from .config.load import read_user_config
from .config.values import add_flag
from .data.images.reading import Picture
from .data.images.video import VIDEO_SUFFIXES
from .evaluation.command import ScoredModel, evaluate_and_report
from .evaluation.scores import Scores
from .evaluation.setup import EvalSetup, plan_evaluation
from .export.formats import export_model
from .modeling.detector import build_detector
from .predict.model import InferenceModel
from .predict.onnx_model import OnnxInferenceModel
from .predict.prediction import predict_in_files, predict_picture
from .predict.predictor import Predictor
from .pretrained.loading import load_weights
from .runs.folder import RunFolder
from .runs.onnx_export import OnnxExport
from .runs.trained_model import TrainedModel
from .standalone.thresholds import ThresholdChoice
from .utils.argument_names import errors_name_arguments
from .utils.errors import UserError
from .utils.files import require_empty
from .utils.logs import console_log, log_file, logger
from .utils.seeds import preserve_global_state


class Run:
    """A trained model: a run folder's best, or a checkpoint, a merged folder or an ONNX export."""

    def __init__(
        self,
        path: str | Path,
        device: str | torch.device | None = None,
        tile: int | None = None,
        image_size: int | None = None,
    ) -> None:
        self.path, self.device, self.tile = Path(path).expanduser().absolute(), device, tile
        self.image_size = image_size
        if comm.is_main_process() and not self.path.exists():
            raise UserError(f"There is no run at {path}.")

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of `pred_classes`."""
        return list(self._predictor.classes)

    @property
    def threshold(self) -> float:
        """The confidence from which a detection is worth showing."""
        return self._predictor.threshold

    @property
    def thresholds(self) -> dict[str, float]:
        """That confidence for each class, since some may have their own."""
        return {name: self._predictor.thresholds.of_class(name) for name in self.classes}

    @property
    def summary(self) -> dict[str, Any]:
        """The content of a finished run's summary.json."""
        if not (file := RunFolder(self.path).summary).exists():
            raise UserError(f"{self.path} is not the folder of a finished run.")
        return json.loads(file.read_bytes())

    def predict(
        self,
        image: Picture | Sequence[Picture],
        threshold: ThresholdChoice = None,
        stream: bool = False,
    ) -> Any:
        """Return `Instances` for a path, a PIL image or an RGB array.

        A list, a folder or a video gives a list, with one for each image or frame.

        Args:
            threshold: return only the detections of at least this confidence. It may be a mapping
                from class names to theirs.
            stream: for a folder or a video, return an iterator that predicts as it goes.
        """
        if isinstance(image, list | tuple):
            return [self.predict(each, threshold, stream) for each in image]
        if isinstance(image, str | Path):
            path = Path(image)
            if path.is_dir() or path.suffix.lower() in VIDEO_SUFFIXES:
                predictions = predict_in_files(self._predictor, path, threshold)
                return predictions if stream else list(predictions)
        prediction = predict_picture(self._predictor, image, threshold)  # type: ignore[arg-type]
        return self._predictor.with_dense_masks(prediction)

    @errors_name_arguments()
    def evaluate(
        self,
        data: str | Path | None = None,
        output: str | Path | None = None,
        options: Mapping[str, Any] | None = None,
        split: str | None = None,
        against: "str | Path | Run | None" = None,
    ) -> Scores:
        """Score the run's validation split, or the folder `data`. The report goes to `output`.

        Args:
            split: "train", "val" or "test".
            against: another model, to compare with on the images that neither has trained on.
        """
        overrides = dict(options or {})
        add_flag(overrides, "--device", "MODEL.DEVICE", self.device)
        add_flag(overrides, "--tile", "INPUT.TILE", self.tile)
        add_flag(overrides, "--image-size", "INPUT.MIN_SIZE_TEST", self.image_size)
        add_flag(overrides, "--split", "DATASETS.EVAL_SPLIT", split)
        user = read_user_config(None, overrides, data)
        folder = None if output is None else Path(output).expanduser()
        if folder:
            require_empty(folder)
        rival = Run(against) if isinstance(against, str | Path) else against
        with preserve_global_state(), log_file():
            setup = plan_evaluation(user, self.path, rival.path if rival else None)
            scored = scored_model(setup, self.path)
            other = scored_model(setup.other, rival.path) if setup.other and rival else None
            return evaluate_and_report(scored, folder, other, setup.left_out)

    @errors_name_arguments()
    def export(
        self,
        format: str = "detectron2",
        output: str | Path | None = None,
        int8: bool = False,
        threshold: ThresholdChoice = None,
        data: str | Path | None = None,
        resize: bool = True,
        image_size: int | None = None,
        fps: float | None = None,
    ) -> Path:
        """Write "detectron2", "onnx", "torchscript" or "torchvision". Return the folder.

        The other arguments are the flags of `repadapter export`.
        """
        vars(self).pop("_predictor", None)  # A `threshold` may become the run's.
        with console_log():
            return export_model(
                self.path,
                format,
                output,
                device=self.device or "cpu",
                int8=int8,
                threshold=threshold,
                data=data,
                resize=resize,
                image_size=self.image_size if image_size is None else image_size,
                fps=fps,
            )

    @cached_property
    @errors_name_arguments()
    def _predictor(self) -> Predictor:
        return Predictor(self.path, self.device, self.tile, self.image_size)

    def _repr_html_(self) -> str | None:
        """Return the run's report for a notebook, in a frame that keeps it from the notebook."""
        if not (report := self.path / "report.html").is_file():
            return None
        page = html.escape(report.read_text(encoding="utf-8"))
        size = 'width="100%" height="720"'
        return f'<iframe title="Report" sandbox="allow-scripts" {size} srcdoc="{page}"></iframe>'


def scored_model(setup: EvalSetup, source: Path) -> ScoredModel:
    """Build the model to evaluate, and bundle it with its path, config and thresholds."""
    return ScoredModel(
        source, setup.cfg, build_inference_model(setup), setup.thresholds, setup.method
    )


def build_inference_model(setup: EvalSetup) -> InferenceModel:
    """Build the detector that is to be scored, and load its weights."""
    logger.info(f"Scoring {setup.path}")
    if isinstance(setup.model, OnnxExport):
        return OnnxInferenceModel(setup.model, setup.cfg)
    cfg, detector = setup.cfg, build_detector(setup.cfg)
    trained_tile = 0
    if isinstance(setup.model, TrainedModel):
        setup.model.restore(detector)
        setup.model.model.clear()  # The detector has its own copy, and scoring needs the memory.
        trained_tile = setup.model.cfg.INPUT.TILE
    elif missing := load_weights(detector, setup.model, cfg, batches=list):
        raise UserError(f"{setup.path} has no {missing[0]} that fits this config.")
    model = InferenceModel(detector.eval(), cfg, trained_tile)
    model.free_unfolded_resnet()
    return model
