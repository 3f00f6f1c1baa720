"""Score predictions against the checked data, by each benchmark's own protocol."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm
from tqdm import tqdm

from ..data.batches import shielded
from ..data.mapper import Mapper
from ..data.samples import Record
from ..logs import logger
from .ap_cityscapes import CityscapesEvaluator
from .ap_coco import CocoEvaluator
from .ap_voc import VocEvaluator
from .outcome import Outcome
from .scores import format_scores
from .spotting import Spotter

__all__ = ["build_evaluator", "format_scores"]


def build_evaluator(
    cfg: CfgNode, dataset_name: str, output_dir: str | Path | None = None
) -> DatasetEvaluator:
    """The evaluator for a dataset that `prepare_data` has seen. It saves to `output_dir`."""
    metadata = MetadataCatalog.get(dataset_name)
    protocol, masks = metadata.get("evaluator_type"), cfg.MODEL.MASK_ON
    classes = list(cfg.DATASETS.CLASSES or metadata.thing_classes)
    if protocol == "pascal_voc":
        return VocEvaluator(dataset_name, classes, output_dir, eleven_points=metadata.year == 2007)
    if protocol == "cityscapes_instance" and masks:
        return CityscapesEvaluator(dataset_name, classes, output_dir)
    official = metadata.get("official_coco", False)
    tasks = ["bbox", *["segm"] * masks, *["keypoints"] * cfg.MODEL.KEYPOINT_ON]
    sigmas = cfg.TEST.KEYPOINT_OKS_SIGMAS
    return CocoEvaluator(dataset_name, classes, output_dir, tasks, official, sigmas)


def score(cfg: CfgNode, spot: Spotter, folder: Path | None, table: bool = True) -> Outcome | None:
    """Log each test set's scores. The main rank returns the first set's outcome."""
    outcomes = []
    for name in cfg.DATASETS.TEST:
        official: Any = build_evaluator(cfg, name, folder and folder / "inference")
        # The analysis needs COCO's matching, whatever protocol gives the scores.
        is_coco = isinstance(official, CocoEvaluator)
        matcher = (
            official
            if is_coco
            else CocoEvaluator(name, official.classes, None, ["bbox"], False, [])
        )
        evaluators = [official] if is_coco else [official, matcher]
        loader = build_detection_test_loader(cfg, name, mapper=partial(with_pixels, spot.mapper))
        quiet = None if comm.is_main_process() else True
        with shielded(loader) as batches:
            for (record,) in tqdm(batches, "Scoring", len(loader), leave=False, disable=quiet):
                found = spot(record.pop("pixels").numpy())
                for evaluator in evaluators:
                    evaluator.process([record], [{"instances": found}])
        scores, *_ = (evaluator.evaluate() for evaluator in evaluators)
        if scores:
            brief = ", ".join(f"{task} AP {values['AP']:.1f}" for task, values in scores.items())
            title = name if len(cfg.DATASETS.TEST) > 1 else "Scores"
            logger.info(f"{title}:\n{format_scores(scores)}" if table else f"{title}: {brief}")
            outcomes.append(
                Outcome(name, official.classes, scores, matcher.images, matcher.matches)
            )
    return outcomes[0] if outcomes else None


def with_pixels(mapper: Mapper, record: Record) -> Record:
    return {**record, "annotations": [], "pixels": torch.tensor(mapper.read(record))}
