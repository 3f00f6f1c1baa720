"""Score predictions against the checked data, by each benchmark's own protocol."""

from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator

from .ap_cityscapes import CityscapesEvaluator
from .ap_coco import CocoEvaluator
from .ap_voc import VocEvaluator
from .scores import format_scores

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
    return CocoEvaluator(dataset_name, classes, output_dir, masks=masks, official=official)
