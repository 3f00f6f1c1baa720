"""Check the data that a config names, register it with Detectron2, and complete the config."""

import dataclasses
import hashlib
import json
import pickle
from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..errors import UserError
from ..logs import logger
from .benchmarks import find_benchmark, require_files
from .checks.holdout import shuffled
from .checks.keypoints import mirror_pairs
from .checks.report import Report
from .checks.splits import Checked, check_sources
from .depth import choose_range
from .own import check_own, needs_of
from .samples import Record, Sample, learned_objects


def prepare_data(cfg: CfgNode, *, training: bool = True, whole: bool = False) -> int:
    """Make an unfrozen config's datasets ready, and return the number of training images.

    Call it on every rank. Without `training`, a training split that is not needed is not read and
    counts as 0; and a folder with no validation split is scored `whole`, if asked.
    """
    data = cfg.DATASETS
    if data.DIR or data.TRAIN_ANNOTATIONS or data.VAL_ANNOTATIONS:
        _prepare_own_data(cfg, training, whole)
        train_names = data.TRAIN
    else:
        train_names = data.TRAIN if training else ()
        _prepare_named_data(cfg, train_names)
    head = "RETINANET" if cfg.MODEL.META_ARCHITECTURE == "RetinaNet" else "ROI_HEADS"
    cfg.MODEL[head].NUM_CLASSES = len(data.CLASSES)
    if cfg.MODEL.KEYPOINT_ON:
        names = list(MetadataCatalog.get([*train_names, *data.TEST][0]).get("keypoint_names", []))
        if not names or names != (data.KEYPOINTS or names):
            raise UserError(
                f"The data has the keypoints {names}; DATASETS.KEYPOINTS is {data.KEYPOINTS}."
            )
        if len(cfg.TEST.KEYPOINT_OKS_SIGMAS) not in (0, len(names)):
            raise UserError(f"TEST.KEYPOINT_OKS_SIGMAS must have {len(names)} values.")
        data.KEYPOINTS, cfg.MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS = names, len(names)

    train = [record for name in train_names for record in DatasetCatalog.get(name)]
    objects = [x for record in train for x in learned_objects(record)]
    if cfg.MODEL.MASK_ON and not all("segmentation" in x for x in objects):
        raise UserError(f"{', '.join(train_names)}: MODEL.MASK_ON needs a 'segmentation' each.")
    if cfg.MODEL.MASK_ON and not all(isinstance(x["segmentation"], list) for x in objects):
        cfg.INPUT.MASK_FORMAT = "bitmask"
    return len(train)


def _prepare_own_data(cfg: CfgNode, training: bool, whole: bool) -> None:
    data = cfg.DATASETS
    checked = check_own(cfg, training, whole)
    if "train" in checked.splits:
        _limit_training_images(checked, ["train"], data)
    # Different data gets different names, so that two configs can be in use at once.
    identity = {
        key: value for key, value in data.items() if key not in ("TRAIN", "TEST", "KEYPOINTS")
    }
    identity |= {"CLASSES": checked.classes, "": (cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON, whole)}
    prefix = "own_" + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    for split in checked.splits:
        _register(f"{prefix}_{split}", split, checked, {"evaluator_type": "coco"})
    data.TRAIN = (f"{prefix}_train",) if "train" in checked.splits else ()
    data.TEST = (f"{prefix}_{data.EVAL_SPLIT}",)
    data.CLASSES = checked.classes
    _log(checked)


def _prepare_named_data(cfg: CfgNode, train_names: tuple[str, ...]) -> None:
    data = cfg.DATASETS
    names = list(dict.fromkeys([*train_names, *data.TEST]))
    if not names:
        raise UserError("There is no data: give --data DIR, or set DATASETS.TRAIN and TEST.")
    benchmarks = {name: found for name in names if (found := find_benchmark(name))}
    for name in names:
        if name not in benchmarks:
            data.CLASSES = _registered_classes(name, list(data.CLASSES))
    if data.MAX_TRAIN_IMAGES and any(n not in benchmarks or n in data.TEST for n in train_names):
        raise UserError(
            "DATASETS.MAX_TRAIN_IMAGES needs --data, or a benchmark split that is not also scored."
        )
    if not benchmarks:
        return
    require_files(benchmarks)
    sources = {name: benchmark.source for name, benchmark in benchmarks.items()}
    classes = data.CLASSES or next(iter(benchmarks.values())).classes
    checked = check_sources(sources, dataclasses.replace(needs_of(cfg), classes=classes), True)
    if train_names and data.MAX_TRAIN_IMAGES:
        _limit_training_images(checked, list(train_names), data)
        data.TRAIN = tuple(name for name in train_names if checked.splits[name])
    for name in checked.splits:
        _register(name, name, checked, benchmarks[name].metadata)
    data.CLASSES = checked.classes
    _log(checked)


def _registered_classes(name: str, expected: list[str]) -> list[str]:
    if name not in DatasetCatalog:
        raise UserError(
            f"'{name}' is neither a COCO, VOC or Cityscapes split nor in the DatasetCatalog. "
            "Give a folder of your own with --data."
        )
    try:
        DatasetCatalog.get(name)  # register_coco_instances only learns the classes on loading
    except OSError as error:
        raise UserError(f"Cannot load the dataset '{name}': {error}") from error
    classes = list(MetadataCatalog.get(name).get("thing_classes", expected))
    if not classes:
        raise UserError(f"Set 'thing_classes' for '{name}' in the MetadataCatalog.")
    if expected and classes != expected:
        raise UserError(f"'{name}' has the classes {classes}, but the model has {expected}.")
    return classes


def _limit_training_images(checked: Checked, names: list[str], data: CfgNode) -> None:
    if data.MAX_TRAIN_IMAGES:
        # Images with objects come first, since the loader skips the others.
        order = shuffled([s for name in names for s in checked.splits[name]], data.SPLIT_SEED)
        order.sort(key=Sample.has_objects, reverse=True)
        kept = {id(sample) for sample in order[: data.MAX_TRAIN_IMAGES]}
        for name in names:
            checked.splits[name] = [s for s in checked.splits[name] if id(s) in kept]


def _register(name: str, split: str, checked: Checked, metadata: dict[str, Any]) -> None:
    samples, classes, points = checked.splits[split], checked.classes, checked.keypoints
    metadata = {**metadata, "own_class_ids": checked.class_ids[split]}
    if extents := [sample.extent for sample in samples if sample.extent]:
        metadata["pixel_range"] = choose_range(extents)
    if points:
        metadata = {**metadata, "keypoint_names": points, "keypoint_flip_map": mirror_pairs(points)}
    class_ids = {class_name: index for index, class_name in enumerate(classes)}
    records: list[Record] = [sample.as_record(class_ids) for sample in samples]
    DatasetCatalog.data.pop(name, None)
    MetadataCatalog.data.pop(name, None)
    # As bytes, each caller gets its own copy and forked loader workers share the memory.
    DatasetCatalog.register(name, partial(pickle.loads, pickle.dumps(records)))
    MetadataCatalog.get(name).set(thing_classes=list(classes), **metadata)


def _log(checked: Checked) -> None:
    report = Report.of(checked)
    logger.info("Data:\n%s\n%s", report.table(), report.sizes)
    for warning in report.warnings:
        logger.warning(warning)
