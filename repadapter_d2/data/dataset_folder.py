"""Find the splits in the user's own dataset folder, and check them."""

import dataclasses
import hashlib
from pathlib import Path

from detectron2.config import CfgNode

from ..config.defaults import default_config
from ..config.nodes import with_overrides
from ..utils.errors import UserError
from ..utils.logs import logger
from .checks.holdout import Holdout
from .checks.report import Report
from .checks.splits import Checked, LabelRequirements, check_own_data, check_sources
from .formats.detect import LAYOUTS, find_sources, source_at
from .samples import Source

PATH_KEYS = ("TRAIN_ANNOTATIONS", "TRAIN_IMAGES", "VAL_ANNOTATIONS", "VAL_IMAGES")


def check_folder(path: str | Path, masks: bool) -> Report:
    """Check the labels and images of a folder's training and validation splits."""
    keys = with_overrides(default_config(), {"DATASETS.DIR": str(path)}).DATASETS
    return Report.of(load_training_splits(keys, LabelRequirements(masks)))


def names_a_folder(keys: CfgNode) -> bool:
    """Return whether the DATASETS keys point to the user's files, not to registered datasets."""
    return bool(keys.DIR or keys.TRAIN_ANNOTATIONS or keys.VAL_ANNOTATIONS)


def load_training_splits(keys: CfgNode, requirements: LabelRequirements) -> Checked:
    """Read and check "train", "val" and EVAL_SPLIT. Hold out "val" if the folder has none."""
    sources = find_split_sources(keys, ["train", "val", keys.EVAL_SPLIT], requirements.keypoints)
    require_test_split(keys, sources)
    if "train" not in sources:
        raise UserError(
            f"Found no COCO, VOC, YOLO or LabelMe training labels in {describe_location(keys)}. "
            f"{LAYOUTS}"
        )
    holdout = Holdout(keys.HOLDOUT, keys.SPLIT_SEED, keys.CAREFUL_HOLDOUT)
    return check_own_data(sources, requirements, holdout)


def load_evaluation_splits(
    keys: CfgNode, requirements: LabelRequirements, is_new_folder: bool
) -> Checked:
    """Read and check what is needed to score EVAL_SPLIT.

    A folder with no validation split is scored whole if it is not the one that the model was
    trained on. In that one, the holdout is drawn again.
    """
    sources = find_split_sources(keys, [keys.EVAL_SPLIT], requirements.keypoints)
    require_test_split(keys, sources)
    if sources:
        return check_sources(sources, requirements)
    for split in ("test", "train") if is_new_folder else ():
        if found := find_split_sources(keys, [split], requirements.keypoints):
            checked = check_sources({"val": found[split]}, requirements)
            if dataset_digest(checked) == keys.DIGEST:  # The run's own data, in another place.
                break
            logger.warning(
                f"{describe_location(keys)} has no validation split, so all of "
                f"{found[split].labels} is scored, with any images that the model was trained on."
            )
            return checked
    return load_training_splits(keys, requirements)


def require_test_split(keys: CfgNode, sources: dict[str, Source]) -> None:
    if keys.EVAL_SPLIT == "test" and "test" not in sources:
        raise UserError(
            f"DATASETS.EVAL_SPLIT is 'test', but {describe_location(keys)} has no test split."
        )


def describe_location(keys: CfgNode) -> str:
    return keys.DIR or "the data that the DATASETS keys name"


def dataset_digest(checked: Checked) -> str:
    """Return a hash of the dataset's pixels, which survives a move or a rename."""
    images = sorted(sample.digest for split in checked.splits.values() for sample in split)
    return "sha256:" + hashlib.sha256(b"".join(images)).hexdigest()[:16]


def absolute_paths(keys: CfgNode) -> dict[str, str]:
    """Return DIR and those of PATH_KEYS that are set, as absolute paths."""
    paths, base = {}, Path.cwd()
    if keys.DIR:
        root = Path(keys.DIR).expanduser().resolve()
        paths["DIR"] = str(root)
        base = root.parent if root.is_file() else root
    # Symbolic links stay: a linked label file belongs with the images beside the link.
    return paths | {key: str(base / Path(keys[key]).expanduser()) for key in PATH_KEYS if keys[key]}


def find_split_sources(keys: CfgNode, splits: list[str], keypoints: bool) -> dict[str, Source]:
    """Locate those of `splits` that exist: by their DATASETS keys, or else by the layout."""
    splits = list(dict.fromkeys(splits))
    paths = {key: Path(path) for key, path in absolute_paths(keys).items()}
    root = paths.get("DIR")
    sources = {}
    for split in splits:
        if labels := paths.get(f"{split.upper()}_ANNOTATIONS"):
            sources[split] = source_at(labels, split, root)
    remaining = [split for split in splits if split not in sources]
    if root and remaining:
        # One YAML gives all of a YOLO dataset's splits. Any other file is one split only.
        already_used = [
            path
            for key, path in paths.items()
            if key.endswith("_ANNOTATIONS") and path.suffix not in (".yaml", ".yml")
        ]
        for split, source in find_sources(root, remaining, keypoints).items():
            if source.labels not in already_used:
                sources[split] = source
    for split in sources:
        if images := paths.get(f"{split.upper()}_IMAGES"):
            if not images.is_dir():
                raise UserError(f"The {split} images {images} are not a folder.")
            sources[split] = dataclasses.replace(sources[split], image_folders=(images,))
    return {split: sources[split] for split in splits if split in sources}
