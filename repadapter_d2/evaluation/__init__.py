"""Score predictions against the checked data, by each benchmark's own protocol."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog, build_detection_test_loader
from detectron2.evaluation import DatasetEvaluator, inference_on_dataset
from detectron2.utils import comm
from tqdm import tqdm

from ..data.batches import shielded
from ..data.mapper import Mapper
from ..logs import logger
from .ap_cityscapes import CityscapesEvaluator
from .ap_coco import CocoEvaluator
from .ap_voc import VocEvaluator
from .scores import Scores, format_scores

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


def score(cfg: CfgNode, model: Any, folder: Path | None, table: bool = True) -> Scores:
    """Log each set's scores. Returns the first set's on the main rank, and {} on the others."""
    everything = []
    for name in cfg.DATASETS.TEST:
        evaluator = build_evaluator(cfg, name, folder and folder / "inference")
        quiet = None if comm.is_main_process() else True
        loader = build_detection_test_loader(cfg, name, mapper=Mapper(cfg, False))
        with shielded(loader) as batches:
            progress = tqdm(batches, "Scoring", len(loader), leave=False, disable=quiet)
            scores = inference_on_dataset(model, progress, evaluator)
        if scores:
            brief = ", ".join(f"{task} AP {values['AP']:.1f}" for task, values in scores.items())
            title = name if len(cfg.DATASETS.TEST) > 1 else "Scores"
            logger.info(f"{title}:\n{format_scores(scores)}" if table else f"{title}: {brief}")
            everything.append(dict(scores))
    return everything[0] if everything else {}
