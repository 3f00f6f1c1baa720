"""Check the datasets that a config names, and register them in Detectron2's catalog."""

import dataclasses
import hashlib
import json
import pickle
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog, MetadataCatalog

from ..utils.errors import UserError
from .benchmarks import find_benchmark, require_files
from .bit_depth import choose_range
from .checks.holdout import shuffled
from .checks.keypoints import mirror_pairs
from .checks.report import Report
from .checks.splits import Checked, LabelRequirements, check_sources
from .dataset_folder import (
    absolute_paths,
    dataset_digest,
    load_evaluation_splits,
    load_training_splits,
    names_a_folder,
)
from .samples import Record, Sample


@dataclass(frozen=True)
class Datasets:
    """What loading found out about a config's data."""

    #: Names in Detectron2's catalog, for DATASETS.TRAIN and DATASETS.TEST.
    train_names: tuple[str, ...]
    test_names: tuple[str, ...]
    classes: list[str]
    #: Whether the labels were checked for mask training.
    has_masks: bool
    #: None if all are datasets that the user registered, which are not checked.
    report: Report | None
    #: For a dataset folder: its absolute paths and its digest, by their keys below DATASETS.
    location: dict[str, str] = field(default_factory=dict)

    @cached_property
    def train_records(self) -> list[Record]:
        return [record for name in self.train_names for record in DatasetCatalog.get(name)]

    @cached_property
    def test_records(self) -> list[Record]:
        return [record for name in self.test_names for record in DatasetCatalog.get(name)]

    @property
    def metadata(self) -> Any:
        """The catalog's metadata of the first dataset."""
        return MetadataCatalog.get([*self.train_names, *self.test_names][0])


def load_datasets(
    cfg: CfgNode, *, training: bool = True, detect_masks: bool = False, is_new_folder: bool = False
) -> Datasets:
    """Read, check and register the config's data. Every rank must call this.

    Args:
        training: if False, the training split is read only where scoring needs it.
        detect_masks: decide from the labels whether to use masks, in place of MODEL.MASK_ON.
        is_new_folder: the folder is not the one that the model was trained on.
    """
    keys = cfg.DATASETS
    requirements = LabelRequirements(
        masks=cfg.MODEL.MASK_ON,
        keypoints=cfg.MODEL.KEYPOINT_ON,
        classes=keys.CLASSES,
        crowds_as_objects=keys.CROWDS_AS_OBJECTS,
    )
    if not names_a_folder(keys):
        return _load_named_datasets(keys, keys.TRAIN if training else (), requirements)
    if keys.EVAL_SPLIT not in ("val", "test"):
        raise UserError(f"DATASETS.EVAL_SPLIT must be 'val' or 'test', not '{keys.EVAL_SPLIT}'.")
    if detect_masks:
        requirements = dataclasses.replace(requirements, masks=None)
    if training or not keys.CLASSES:
        checked = load_training_splits(keys, requirements)
    else:
        checked = load_evaluation_splits(keys, requirements, is_new_folder)
    return _register_folder(keys, checked, training)


def _register_folder(keys: CfgNode, checked: Checked, training: bool) -> Datasets:
    """Register the splits of a dataset folder, under names that are made up for them."""
    location = absolute_paths(keys)
    if "train" in checked.splits:
        location["DIGEST"] = dataset_digest(checked)
        _limit_training_images(checked, ["train"], keys)
    # Different data gets different names, so that two configs can be in use at once.
    identity = {**keys, **location, "TRAIN": None, "TEST": None, "CLASSES": checked.classes}
    identity |= {"KEYPOINTS": checked.keypoints, "MASKS": checked.has_masks}
    prefix = "own_" + hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    for split in checked.splits:
        _register(
            f"{prefix}_{split}", split, checked, {"evaluator_type": "coco", "folder_split": split}
        )
    scored = dict.fromkeys(["val", keys.EVAL_SPLIT] if training else [keys.EVAL_SPLIT])
    return Datasets(
        train_names=(f"{prefix}_train",) if "train" in checked.splits else (),
        test_names=tuple(f"{prefix}_{split}" for split in scored),
        classes=checked.classes,
        has_masks=checked.has_masks,
        report=Report.of(checked),
        location=location,
    )


def _load_named_datasets(
    keys: CfgNode, train_names: tuple[str, ...], requirements: LabelRequirements
) -> Datasets:
    """Load COCO, VOC and Cityscapes splits by name, and look up those that the user registered."""
    names = list(dict.fromkeys([*train_names, *keys.TEST]))
    if not names:
        raise UserError("There is no data: give --data DIR, or set DATASETS.TRAIN and TEST.")
    benchmarks = {name: found for name in names if (found := find_benchmark(name))}
    classes = list(keys.CLASSES)
    for name in names:
        if name not in benchmarks:
            classes = _registered_classes(name, classes)
    can_be_limited = all(name in benchmarks and name not in keys.TEST for name in train_names)
    if keys.MAX_TRAIN_IMAGES and not can_be_limited:
        raise UserError(
            "DATASETS.MAX_TRAIN_IMAGES needs --data, or a benchmark split that is not also scored."
        )
    if not benchmarks:
        return Datasets(train_names, keys.TEST, classes, bool(requirements.masks), report=None)

    require_files(benchmarks)
    sources = {name: benchmark.source for name, benchmark in benchmarks.items()}
    official_classes = next(iter(benchmarks.values())).classes
    requirements = dataclasses.replace(requirements, classes=classes or official_classes)
    checked = check_sources(sources, requirements, official=True)
    if keys.MAX_TRAIN_IMAGES:
        _limit_training_images(checked, list(train_names), keys)
        train_names = tuple(name for name in train_names if checked.splits[name])
    for name in checked.splits:
        _register(name, name, checked, benchmarks[name].metadata)
    return Datasets(train_names, keys.TEST, checked.classes, checked.has_masks, Report.of(checked))


def _registered_classes(name: str, expected: list[str]) -> list[str]:
    """Return the classes of a dataset that the user registered. Refuse others than `expected`."""
    if name not in DatasetCatalog:
        raise UserError(
            f"'{name}' is neither a COCO, VOC or Cityscapes split nor in the DatasetCatalog. "
            "Give a folder of your own with --data."
        )
    try:
        DatasetCatalog.get(name)  # register_coco_instances only learns the classes on loading.
    except OSError as error:
        raise UserError(f"Cannot load the dataset '{name}': {error}") from error
    classes = list(MetadataCatalog.get(name).get("thing_classes", expected))
    if not classes:
        raise UserError(f"Set 'thing_classes' for '{name}' in the MetadataCatalog.")
    if expected and classes != expected:
        raise UserError(f"'{name}' has the classes {classes}, but the model has {expected}.")
    return classes


def _limit_training_images(checked: Checked, names: list[str], keys: CfgNode) -> None:
    """Keep a seeded sample of MAX_TRAIN_IMAGES images in the splits `names`, if that is set."""
    if not keys.MAX_TRAIN_IMAGES:
        return
    order = shuffled([sample for name in names for sample in checked.splits[name]], keys.SPLIT_SEED)
    # Images with objects come first, since the loader may skip the others.
    order.sort(key=Sample.has_objects, reverse=True)
    kept = {id(sample) for sample in order[: keys.MAX_TRAIN_IMAGES]}
    for name in names:
        checked.splits[name] = [sample for sample in checked.splits[name] if id(sample) in kept]


def _register(name: str, split: str, checked: Checked, metadata: dict[str, Any]) -> None:
    """Put one checked split into Detectron2's catalogs as `name`, replacing any earlier one."""
    samples = checked.splits[split]
    metadata = {**metadata, "label_file_class_ids": checked.class_ids[split]}
    if extents := [sample.extent for sample in samples if sample.extent]:
        metadata["pixel_range"] = choose_range(extents)
    if checked.keypoints:
        metadata["keypoint_names"] = checked.keypoints
        metadata["keypoint_flip_map"] = mirror_pairs(checked.keypoints)
    class_ids = {class_name: index for index, class_name in enumerate(checked.classes)}
    records = [sample.as_record(class_ids) for sample in samples]
    DatasetCatalog.data.pop(name, None)
    MetadataCatalog.data.pop(name, None)
    # As bytes, each caller gets its own copy and forked loader workers share the memory.
    DatasetCatalog.register(name, partial(pickle.loads, pickle.dumps(records)))
    MetadataCatalog.get(name).set(thing_classes=list(checked.classes), **metadata)
