"""Find the splits in the user's dataset folders, and check them."""

import dataclasses
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from detectron2.config import CfgNode

from ..config.defaults import default_config
from ..config.nodes import with_overrides
from ..utils.errors import UserError
from .checks.classes import warn_of_classes
from .checks.holdout import Holdout, count_objects, shuffled, without
from .checks.report import Report
from .checks.splits import Checked, LabelRequirements, check_sources, warn_of_unlabelled_images
from .formats.detect import LAYOUTS, find_sources, source_at
from .samples import ReadOptions, Sample, Source
from .splitting import (
    NOT_TRAINED,
    UNSPLIT,
    ImageSplit,
    Splits,
    has_objects,
    keep_scorable,
    merge_folders,
    split_for_training,
)

PATH_KEYS = ("TRAIN_ANNOTATIONS", "TRAIN_IMAGES", "VAL_ANNOTATIONS", "VAL_IMAGES")
#: To score a split of a folder that is new to the model, the first of these that it has is read.
STAND_IN_SPLITS = {
    "train": ("train", "val", "test"),
    "val": ("val", "test", "train"),
    "test": ("test",),
}


def check_folder(path: str | Path, masks: bool) -> Report:
    """Check the labels and images of a folder's training and validation splits."""
    keys = with_overrides(default_config(), {"DATASETS.DIR": str(path)}).DATASETS
    return Report.of(load_training_splits(keys, LabelRequirements(masks)))


def names_a_folder(keys: CfgNode) -> bool:
    """Return whether the DATASETS keys point to the user's files, not to registered datasets."""
    return bool(keys.DIR or keys.TRAIN_ANNOTATIONS or keys.VAL_ANNOTATIONS)


def load_training_splits(
    keys: CfgNode,
    requirements: LabelRequirements,
    earlier: ImageSplit = NOT_TRAINED,
    resize_holdout: bool = False,
) -> Checked:
    """Return "train", "val" and, if it is EVAL_SPLIT, "test". Hold out "val" if there is none.

    Args:
        earlier: the split of the model that training starts from.
        resize_holdout: hold out DATASETS.HOLDOUT of the images, however many `earlier` did.
    """
    checked, folders = read_training_folders(keys, requirements)
    problems = checked.problems
    holdout = Holdout(keys.HOLDOUT, keys.SPLIT_SEED, keys.CAREFUL_HOLDOUT, resize_holdout)
    merged = merge_folders([mark_unsplit(folder) for folder in folders], problems)
    splits = split_for_training(merged, earlier, holdout, problems)
    if keys.EVAL_SPLIT == "test" and not has_objects(splits["test"]):
        raise UserError(
            f"The test split of {describe_location(keys)} has no labelled image that the model "
            "has not trained on. Add some, or leave out DATASETS.EVAL_SPLIT test."
        )
    trained_classes = count_objects(splits["train"])
    warn_of_classes(
        "Classes with no training object that is not 'iscrowd', which will score 0",
        [name for name in checked.classes if name not in trained_classes],
        problems,
    )
    return with_splits(checked, {name: split for name, split in splits.items() if split})


def read_training_folders(
    keys: CfgNode, requirements: LabelRequirements
) -> tuple[Checked, list[Splits]]:
    """Read and check what training needs of each folder, and return it as the files divide it."""
    wanted = ["train", "val", "test"] if keys.EVAL_SPLIT == "test" else ["train", "val"]
    sources = []
    for folder in keys_of_each_folder(keys):
        sources.append(find_split_sources(folder, wanted, requirements.keypoints))
        # A later folder may add only validation or test images.
        if not sources[-1] or "train" not in sources[0]:
            raise UserError(f"Found no training labels in {describe_location(folder)}. {LAYOUTS}")
    require_test_split(keys, sources)
    checked, folders = check_folders(sources, requirements)
    for found, splits in zip(sources, folders, strict=True):
        if all(
            source.format in ("voc", "labelme") and source.labels.is_dir()
            for source in found.values()
        ):
            samples = [sample for split in splits.values() for sample in split]
            warn_of_unlabelled_images(samples, checked.problems)
        if "train" in found and found["train"].labels.stem.lower() == "trainval":
            scored = {s.path for name, split in splits.items() if name != "train" for s in split}
            train = splits["train"]
            splits["train"] = [sample for sample in train if sample.path not in scored] or train
    digest = dataset_digest(s for splits in folders for split in splits.values() for s in split)
    return dataclasses.replace(checked, digest=digest), folders


def mark_unsplit(splits: Splits) -> Splits:
    """Rename "train" to UNSPLIT if the folder has no "val", or gives the same files for both."""
    others = {name: split for name, split in splits.items() if name not in ("train", "val")}
    if "val" not in splits:
        return others | {UNSPLIT: splits.get("train", [])}
    if {s.path for s in splits.get("train", [])} == {s.path for s in splits["val"]}:
        return others | {UNSPLIT: splits["train"]}
    return splits


def load_scored_split(
    keys: CfgNode, requirements: LabelRequirements, model_split: ImageSplit, is_new_folder: bool
) -> Checked:
    """Return EVAL_SPLIT, less unchanged pre-labels and, except in "train", the trained images.

    Args:
        is_new_folder: the data is not where the model's was. Such a folder is scored whole if it
            has no validation split.
    """
    name = keys.EVAL_SPLIT
    choices = STAND_IN_SPLITS[name] if is_new_folder else (name,)
    sources = [
        first_source(folder, choices, requirements.keypoints)
        for folder in keys_of_each_folder(keys)
    ]
    require_test_split(keys, sources)
    # In the run's own data, only the split that training made tells which images these are.
    can_resplit = not is_new_folder and name != "test"
    if can_resplit and (name == "train" or keys.EXTRA_DIRS or not sources[0]):
        return load_run_split(keys, requirements, model_split)
    if not any(sources):
        raise UserError(f"Found no labels in {describe_location(keys)}. {LAYOUTS}")

    checked, folders = check_folders(sources, requirements)
    as_scored = [{name: split} for folder in folders for split in folder.values()]
    samples = merge_folders(as_scored, checked.problems)[name]
    trained = [] if name == "train" else model_split.recognise(samples)[0]
    samples = keep_scorable(samples, trained, checked.problems)
    if can_resplit and not has_objects(samples) and first_source(keys, ["train"], False):
        return load_run_split(keys, requirements, model_split)
    return with_splits(checked, {name: samples})


def load_run_split(
    keys: CfgNode, requirements: LabelRequirements, model_split: ImageSplit
) -> Checked:
    """Return EVAL_SPLIT of the run's own data, divided as training would divide it."""
    checked = load_training_splits(keys, requirements, model_split)
    samples = checked.splits.get(keys.EVAL_SPLIT, [])
    if keys.EVAL_SPLIT == "train":
        samples = keep_scorable(limit_training_images(samples, keys), [], checked.problems)
    return with_splits(checked, {keys.EVAL_SPLIT: samples})


def check_folders(
    sources: Sequence[dict[str, Source]], requirements: LabelRequirements
) -> tuple[Checked, list[Splits]]:
    """Check several folders' splits together, so that they share one list of classes."""

    def label(number: int, split: str) -> str:
        return f"{split} {number}" if number else split

    numbered = list(enumerate(sources))
    checked = check_sources(
        {label(n, split): source for n, found in numbered for split, source in found.items()},
        requirements,
    )
    return checked, [{s: checked.splits[label(n, s)] for s in found} for n, found in numbered]


def with_splits(checked: Checked, splits: Splits) -> Checked:
    """Return `checked` with other splits. One that had no label files takes the first's ids."""
    first_ids = next(iter(checked.class_ids.values()))
    class_ids = {name: checked.class_ids.get(name, first_ids) for name in splits}
    return dataclasses.replace(checked, splits=splits, class_ids=class_ids)


def limit_training_images(samples: list[Sample], keys: CfgNode) -> list[Sample]:
    """Return a seeded choice of MAX_TRAIN_IMAGES of the samples, or all if that is 0."""
    if not keys.MAX_TRAIN_IMAGES:
        return samples
    # Images with objects come first, since the loader may skip the others.
    order = sorted(shuffled(samples, keys.SPLIT_SEED), key=Sample.has_objects, reverse=True)
    return without(samples, order[keys.MAX_TRAIN_IMAGES :])


def require_test_split(keys: CfgNode, sources: Sequence[dict[str, Source]]) -> None:
    if keys.EVAL_SPLIT == "test" and not any("test" in found for found in sources):
        raise UserError(
            f"{describe_location(keys)} has no test split to score. Leave out --split test "
            "(DATASETS.EVAL_SPLIT)."
        )


def describe_location(keys: CfgNode) -> str:
    """Return the dataset's folders, for a message."""
    return ", ".join([keys.DIR or "the data that the DATASETS keys name", *keys.EXTRA_DIRS])


def dataset_digest(samples: Iterable[Sample]) -> str:
    """Return a hash of the dataset's pixels, which survives a move or a rename."""
    images = sorted(sample.digest for sample in samples)
    return "sha256:" + hashlib.sha256(b"".join(images)).hexdigest()[:16]


def keys_of_each_folder(keys: CfgNode) -> list[CfgNode]:
    """Return the DATASETS keys for DIR and for each of EXTRA_DIRS. PATH_KEYS apply to DIR only."""
    if not all(isinstance(folder, str) and folder for folder in keys.EXTRA_DIRS):
        raise UserError(f"DATASETS.EXTRA_DIRS is {keys.EXTRA_DIRS!r}; it takes a list of folders.")
    no_paths: dict[str, object] = {**dict.fromkeys(PATH_KEYS, ""), "EXTRA_DIRS": []}
    return [
        with_overrides(keys, {"EXTRA_DIRS": []}),
        *(with_overrides(keys, no_paths | {"DIR": folder}) for folder in keys.EXTRA_DIRS),
    ]


def first_source(keys: CfgNode, splits: Sequence[str], keypoints: bool) -> dict[str, Source]:
    """Locate the first of `splits` that exists. Return it by its name, or {}."""
    found = (find_split_sources(keys, [split], keypoints) for split in splits)
    return next(filter(None, found), {})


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
    options = ReadOptions.from_config(keys)
    return {
        split: dataclasses.replace(sources[split], options=options)
        for split in splits
        if split in sources
    }
