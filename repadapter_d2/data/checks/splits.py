"""The one path from label files to checked samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import UserError
from ..formats.detect import READERS
from ..images import IMAGE_SUFFIXES
from ..masks import is_rectangle
from ..problems import Problems
from ..samples import Sample, Source, Split
from .box_format import check_box_format
from .classes import own_ids, settle_classes, warn_of_classes
from .decoding import check_images
from .holdout import Holdout, without
from .keypoints import settle_keypoints
from .objects import check_objects


@dataclass(frozen=True)
class LabelRequirements:
    """What the model asks of the labels."""

    #: None: use masks if every object has one.
    masks: bool | None = False
    keypoints: bool = False
    #: Those of a trained model.
    classes: Sequence[str] = ()
    crowds_as_objects: bool = False


@dataclass
class Checked:
    classes: list[str]
    splits: dict[str, list[Sample]]
    problems: Problems
    keypoints: list[str]
    #: For each split, its label files' own id of each class.
    class_ids: dict[str, list[int | str]]
    #: Whether the labels were checked for mask training.
    has_masks: bool


def check_sources(
    sources: dict[str, Source], requirements: LabelRequirements, official: bool = False
) -> Checked:
    """Read and repair the splits, or raise one UserError with all that is wrong.

    An `official` benchmark keeps its own list of classes, and their order.
    """
    problems, classes = Problems(), requirements.classes
    splits = {name: READERS[source.format](source, problems) for name, source in sources.items()}
    masks = requirements.masks
    if masks is None:
        masks = has_outlines(list(splits.values()), requirements.crowds_as_objects)
    check_images([sample for split in splits.values() for sample in split.samples], problems)
    for split in splits.values():
        _check_repeated_images(split, problems)
        check_box_format(split, problems)
        for label in (label for sample in split.samples for label in sample.labels):
            label.crowd &= not requirements.crowds_as_objects
        check_objects(split, masks, problems)
    if official and not classes:
        classes = list(dict.fromkeys(c for split in splits.values() for c in split.listed_classes))
    classes = settle_classes(list(splits.values()), classes, problems)
    points = settle_keypoints(list(splits.values()), problems) if requirements.keypoints else []
    problems.raise_refusals()
    ids = {name: own_ids(split, classes) for name, split in splits.items()}
    samples = {name: split.samples for name, split in splits.items()}
    return Checked(classes, samples, problems, points, ids, masks)


def has_outlines(splits: list[Split], crowds_as_objects: bool) -> bool:
    """Return whether every object has a mask, and not all of those are just its box."""
    labels = [label for split in splits for sample in split.samples for label in sample.labels]
    masks = [label.segmentation for label in labels if crowds_as_objects or not label.crowd]
    return all(masks) and not all(map(is_rectangle, masks))


def check_own_data(
    sources: dict[str, Source], requirements: LabelRequirements, holdout: Holdout
) -> Checked:
    """Check a "train" source and the scored ones. With no "val", hold out a share of "train"."""
    checked = check_sources(sources, requirements)
    splits, problems = checked.splits, checked.problems
    if all(source.labels.is_dir() for source in sources.values()):
        _warn_of_unlabelled_images([s for split in splits.values() for s in split], problems)
    scored = {s.path for name, split in splits.items() if name != "train" for s in split}
    if sources["train"].labels.stem.lower() == "trainval":
        splits["train"] = [s for s in splits["train"] if s.path not in scored] or splits["train"]
    trained_on = {sample.digest: sample for sample in splits["train"]}
    for sample in (s for name, split in splits.items() if name != "train" for s in split):
        if copy := trained_on.get(sample.digest):
            where = sample.where() + f" is a copy of {copy.path}" * (copy.path != sample.path)
            problems.warn("Images both trained on and scored, inflating AP", where)
    if "val" not in splits:
        total = len(splits["train"])
        splits["val"] = holdout.draw(splits["train"], max(1, holdout.size(total)))
        if not splits["val"]:
            file = sources["train"].labels
            raise UserError(f"{file}: to hold out a validation split, label two images.")
        splits["train"] = without(splits["train"], splits["val"])
        checked.class_ids["val"] = checked.class_ids["train"]
        problems.warn(
            "No validation split",
            f"held out {len(splits['val'])} of {total} images of {sources['train'].labels} "
            "(DATASETS.HOLDOUT, DATASETS.SPLIT_SEED)",
        )
    learned = {x.name for sample in splits["train"] for x in sample.labels if not x.crowd}
    kind = "Classes with no training object that is not 'iscrowd', which will score 0"
    warn_of_classes(kind, [name for name in checked.classes if name not in learned], problems)
    return checked


def _check_repeated_images(split: Split, problems: Problems) -> None:
    first: dict[Path, Sample] = {}
    for sample in split.samples:
        if sample.path and (other := first.setdefault(sample.path, sample)) is not sample:
            if other.where() == sample.where():
                problems.warn("Duplicate images under different ids, kept", sample.where())
            else:
                where = f"{other.where()} and {sample.where()} both lead to {sample.path}"
                problems.refuse("Different entries for one image file", where)


def _warn_of_unlabelled_images(samples: list[Sample], problems: Problems) -> None:
    labelled = {sample.path for sample in samples if sample.path}
    for folder in sorted({path.parent for path in labelled}):
        for path in sorted(set(folder.iterdir()) - labelled):
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
                problems.warn("Images with no label file, left out", str(path))
