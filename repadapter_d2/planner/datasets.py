"""Write what loading found out about the data into a config."""

import itertools
from collections.abc import Sequence
from typing import Any

from detectron2.config import CfgNode

from ..config.nodes import num_classes_key, set_key
from ..data.catalog import Datasets
from ..data.samples import Record, non_crowd_annotations
from ..evaluation.evaluate import validation_sets
from ..utils.errors import UserError
from ..utils.logs import logger
from ..utils.names import normalize_class_name


def apply_datasets(cfg: CfgNode, datasets: Datasets) -> None:
    """Set the dataset names, classes, keypoints and mask format, and log the data's report."""
    if datasets.report:
        logger.info(f"Data:\n{datasets.report.table()}\n{datasets.report.sizes}")
        for warning in datasets.report.warnings:
            logger.warning(warning)
    cfg.DATASETS.update(datasets.location)
    cfg.DATASETS.TRAIN = datasets.train_names
    cfg.DATASETS.TEST = datasets.test_names
    cfg.DATASETS.CLASSES = datasets.classes
    set_key(cfg, num_classes_key(cfg), len(datasets.classes))
    if cfg.MODEL.KEYPOINT_ON:
        apply_keypoints(cfg, list(datasets.metadata.get("keypoint_names", [])))
    if cfg.MODEL.MASK_ON:
        apply_mask_format(cfg, datasets)


def apply_categories(cfg: CfgNode, datasets: Datasets, earlier: Sequence[Any] = ()) -> None:
    """Store the class ids of the label files, or else the `earlier` run's, for pre-labels.

    A class that they lack gets the next free number.
    """
    categories: list[list[Any]] = [list(each) for each in datasets.categories or earlier]
    if categories:
        listed = {normalize_class_name(name) for _, name in categories}
        numbers = [number for number, _ in categories if isinstance(number, int)]
        free = itertools.count(max(numbers, default=0) + 1)
        missing = [name for name in datasets.classes if normalize_class_name(name) not in listed]
        categories += [[next(free), name] for name in missing]
    cfg.DATASETS.CATEGORIES = categories


def apply_keypoints(cfg: CfgNode, names: list[str]) -> None:
    """Set the keypoints' names and number. Refuse keys that were set for other keypoints."""
    if not names or (cfg.DATASETS.KEYPOINTS and names != cfg.DATASETS.KEYPOINTS):
        raise UserError(
            f"The data has the keypoints {names}; DATASETS.KEYPOINTS is {cfg.DATASETS.KEYPOINTS}."
        )
    if len(cfg.TEST.KEYPOINT_OKS_SIGMAS) not in (0, len(names)):
        raise UserError(f"TEST.KEYPOINT_OKS_SIGMAS must have {len(names)} values.")
    cfg.DATASETS.KEYPOINTS = names
    cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = len(names)


def apply_mask_format(cfg: CfgNode, datasets: Datasets) -> None:
    """Train on bitmasks unless every mask is a polygon. Refuse objects that have no mask."""
    objects = [each for record in datasets.train_records for each in non_crowd_annotations(record)]
    if not all("segmentation" in each for each in objects):
        names = ", ".join(datasets.train_names)
        raise UserError(f"{names}: MODEL.MASK_ON needs a 'segmentation' for each object.")
    if not all(isinstance(each["segmentation"], list) for each in objects):
        cfg.INPUT.MASK_FORMAT = "bitmask"


def apply_pixel_range(cfg: CfgNode, datasets: Datasets) -> None:
    """Take INPUT.PIXEL_RANGE from high bit depth training images, unless it is set."""
    if not cfg.INPUT.PIXEL_RANGE:
        cfg.INPUT.PIXEL_RANGE = datasets.metadata.get("pixel_range", ())
    if cfg.INPUT.PIXEL_RANGE:
        low, high = cfg.INPUT.PIXEL_RANGE
        logger.info(
            f"Images of over 8 bits: {low:g} to {high:g} become 0 to 255 (INPUT.PIXEL_RANGE)."
        )


def require_training_objects(datasets: Datasets) -> list[Record]:
    """Return the training records, or refuse if they hold no object."""
    if not any(map(non_crowd_annotations, datasets.train_records)):
        raise UserError("DATASETS.TRAIN has no objects to learn from.")
    return datasets.train_records


def check_early_stopping(cfg: CfgNode) -> None:
    """Refuse SOLVER.PATIENCE where only a test split could decide when to stop."""
    if cfg.SOLVER.PATIENCE and not validation_sets(cfg):
        raise UserError(
            "SOLVER.PATIENCE needs a validation set, and a test split is scored only once, at the "
            "end. Add a validation set to DATASETS.TEST, or set SOLVER.PATIENCE 0."
        )
