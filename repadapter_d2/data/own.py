"""The user's own folder: find its splits, and check them."""

import dataclasses
import hashlib
from pathlib import Path

from detectron2.config import CfgNode

from ..config import default_config, derived, thawed
from ..errors import UserError
from ..logs import logger
from .checks.holdout import Holdout
from .checks.report import Report
from .checks.splits import Checked, Needs, check_own_data, check_sources
from .findings import Findings
from .formats import LAYOUTS, READERS, find_sources, source_at
from .masks import is_rectangle
from .samples import Source

PATH_KEYS = ("TRAIN_ANNOTATIONS", "TRAIN_IMAGES", "VAL_ANNOTATIONS", "VAL_IMAGES")


def check_folder(path: str | Path, masks: bool) -> Report:
    """Check a folder's training and validation splits as the start of training would."""
    cfg = derived(default_config(), {"DATASETS.DIR": str(path), "MODEL.MASK_ON": masks})
    return Report.of(check_own(thawed(cfg)))


def needs_of(cfg: CfgNode) -> Needs:
    data = cfg.DATASETS
    return Needs(cfg.MODEL.MASK_ON, cfg.MODEL.KEYPOINT_ON, data.CLASSES, data.CROWDS_AS_OBJECTS)


def check_own(cfg: CfgNode, training: bool = True, whole: bool = False) -> Checked:
    data, needs = cfg.DATASETS, needs_of(cfg)
    if (scored := data.EVAL_SPLIT) not in ("val", "test"):
        raise UserError(f"DATASETS.EVAL_SPLIT must be 'val' or 'test', not '{scored}'.")
    only_scoring = not training and bool(data.CLASSES)
    sources = own_sources(data, [scored] if only_scoring else [], needs.keypoints)
    place = data.DIR or "the DATASETS keys"
    if only_scoring and scored == "val" and not sources and whole:
        for split in ("test", "train"):
            if found := own_sources(data, [split], needs.keypoints):
                checked = check_sources({"val": found[split]}, needs)
                if digest(checked) == data.DIGEST:  # The run's own data, in another place.
                    break
                logger.warning(
                    f"{place} has no validation split, so all of {found[split].labels} is scored, "
                    "with any images that the model was trained on."
                )
                return checked
    if scored == "test" and "test" not in sources:
        raise UserError(f"DATASETS.EVAL_SPLIT is 'test', but there is no test split in {place}.")
    if only_scoring and sources:
        return check_sources(sources, needs)
    sources = own_sources(data, [], needs.keypoints) if only_scoring else sources
    if "train" not in sources:
        raise UserError(
            f"Found no COCO, VOC, YOLO or LabelMe training labels in {place}. {LAYOUTS}"
        )
    holdout = Holdout(data.HOLDOUT, data.SPLIT_SEED, data.CAREFUL_HOLDOUT)
    checked = check_own_data(sources, needs, holdout)
    data.DIGEST = digest(checked)
    return checked


def digest(checked: Checked) -> str:
    """Of all its images' pixels."""
    images = sorted(sample.digest for split in checked.splits.values() for sample in split)
    return "sha256:" + hashlib.sha256(b"".join(images)).hexdigest()[:16]


def own_sources(data: CfgNode, splits: list[str], keypoints: bool) -> dict[str, Source]:
    """Those of `splits` that exist, or of all that training uses. Makes the paths absolute."""
    root = Path(data.DIR).expanduser().resolve() if data.DIR else None
    base = Path.cwd() if root is None else root.parent if root.is_file() else root
    # Not resolved: a linked label file belongs with the images beside the link.
    paths = {key: base / Path(data[key]).expanduser() for key in PATH_KEYS if data[key]}
    data.update({key: str(path) for key, path in paths.items()}, DIR=str(root or ""))
    splits = splits or list(dict.fromkeys(["train", "val", data.EVAL_SPLIT]))
    named = {s: path for s in splits if (path := paths.get(f"{s.upper()}_ANNOTATIONS"))}
    sources = {split: source_at(path, split, root) for split, path in named.items()}
    if root and len(named) < len(splits):
        found = find_sources(root, [split for split in splits if split not in named], keypoints)
        # One YAML gives all of a YOLO set's splits. Any other file is one split only.
        taken = [
            path
            for key, path in paths.items()
            if "ANNOT" in key and path.suffix not in (".yaml", ".yml")
        ]
        sources |= {split: each for split, each in found.items() if each.labels not in taken}
    for split in sources:
        if images := paths.get(f"{split.upper()}_IMAGES"):
            if not images.is_dir():
                raise UserError(f"The {split} images {images} are not a folder.")
            sources[split] = dataclasses.replace(sources[split], image_folders=(images,))
    return {split: sources[split] for split in splits if split in sources}


def has_outlines(data: CfgNode) -> bool:
    """Whether every object of the user's own data has a mask, and not all are just their box."""
    if not (data.DIR or data.TRAIN_ANNOTATIONS):
        return False
    splits = [READERS[x.format](x, Findings()) for x in own_sources(data, [], False).values()]
    labels = [x for split in splits for s in split.samples for x in s.labels]
    labels = [label for label in labels if data.CROWDS_AS_OBJECTS or not label.crowd]
    boxlike = sum(is_rectangle(label.segmentation) for label in labels)
    return all(label.segmentation for label in labels) and boxlike < len(labels)
