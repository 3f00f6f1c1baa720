"""The one path from label files to checked samples."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import UserError
from ..findings import Findings
from ..formats import READERS
from ..images import IMAGE_SUFFIXES
from ..samples import Sample, Source, Split
from .box_format import check_box_format
from .classes import settle_classes, warn_of_classes
from .decoding import check_images
from .keypoints import settle_keypoints
from .objects import check_objects


@dataclass
class Checked:
    classes: list[str]
    splits: dict[str, list[Sample]]
    findings: Findings
    keypoints: list[str]


def check_sources(
    sources: dict[str, Source],
    masks: bool,
    classes: Sequence[str] = (),
    official: bool = False,
    keypoints: bool = False,
) -> Checked:
    """Read and repair the splits, or raise one UserError with all that is wrong.

    `classes` are those of a trained model. An `official` benchmark keeps its own list and order.
    """
    findings = Findings()
    splits = {name: READERS[source.format](source, findings) for name, source in sources.items()}
    check_images([sample for split in splits.values() for sample in split.samples], findings)
    for split in splits.values():
        _check_repeated_images(split, findings)
        if split.source.format == "coco":
            check_box_format(split, findings)
        check_objects(split, masks, findings)
    if official and not classes:
        classes = list(dict.fromkeys(c for split in splits.values() for c in split.listed_classes))
    classes = settle_classes(list(splits.values()), classes, findings)
    points = settle_keypoints(list(splits.values()), findings) if keypoints else []
    findings.raise_refusals()
    return Checked(
        classes, {name: split.samples for name, split in splits.items()}, findings, points
    )


def check_own_data(
    sources: dict[str, Source],
    masks: bool,
    classes: Sequence[str],
    holdout: float,
    seed: int,
    keypoints: bool = False,
) -> Checked:
    """Check a "train" source and the scored ones. With no "val", hold out a share of "train"."""
    checked = check_sources(sources, masks, classes, keypoints=keypoints)
    splits, findings = checked.splits, checked.findings
    if all(source.labels.is_dir() for source in sources.values()):
        _warn_of_unlabelled_images([s for split in splits.values() for s in split], findings)
    scored = {s.path for name, split in splits.items() if name != "train" for s in split}
    if sources["train"].labels.stem.lower() == "trainval":
        splits["train"] = [s for s in splits["train"] if s.path not in scored] or splits["train"]
    for sample in splits["train"]:
        if sample.path in scored:
            findings.warn("Images both trained on and scored, inflating AP", sample.where())
    if "val" not in splits:
        total = len(splits["train"])
        splits["train"], splits["val"] = _hold_out(splits["train"], holdout, seed)
        findings.warn(
            "No validation split",
            f"held out {len(splits['val'])} of {total} images of {sources['train'].labels} "
            "(DATASETS.HOLDOUT, DATASETS.SPLIT_SEED)",
        )
    learned = {x.name for sample in splits["train"] for x in sample.labels if not x.crowd}
    kind = "Classes with no training object that is not 'iscrowd', which will score 0"
    warn_of_classes(kind, [name for name in checked.classes if name not in learned], findings)
    return checked


def shuffled(samples: list[Sample], seed: int) -> list[Sample]:
    """A seeded order that depends on the images' names, not on where or how they are listed."""
    return sorted(samples, key=lambda s: random.Random(f"{seed} {_path(s).stem!a}").random())


def _path(sample: Sample) -> Path:
    assert sample.path, "missing images were refused"
    return sample.path


def _hold_out(samples: list[Sample], share: float, seed: int) -> tuple[list[Sample], list[Sample]]:
    if not 0 < share < 1:
        raise UserError(f"DATASETS.HOLDOUT must be between 0 and 1, not {share}.")
    order = shuffled(samples, seed)
    labelled = [sample for sample in order if sample.has_objects()]
    if len(labelled) < 2:
        raise UserError(
            f"{samples[0].label_file}: holding out a validation split needs two labelled images."
        )
    # Each side gets a labelled image, however few there are.
    rest = [s for s in order if s is not labelled[0] and s is not labelled[-1]]
    held = {id(s) for s in [labelled[0], *rest][: max(1, round(share * len(samples)))]}
    return [s for s in samples if id(s) not in held], [s for s in samples if id(s) in held]


def _check_repeated_images(split: Split, findings: Findings) -> None:
    first: dict[Path, Sample] = {}
    for sample in split.samples:
        if sample.path and (other := first.setdefault(sample.path, sample)) is not sample:
            if other.where() == sample.where():
                findings.warn("Duplicate images under different ids, kept", sample.where())
            else:
                where = f"{other.where()} and {sample.where()} both lead to {sample.path}"
                findings.refuse("Different entries for one image file", where)


def _warn_of_unlabelled_images(samples: list[Sample], findings: Findings) -> None:
    labelled = {_path(sample) for sample in samples}
    for folder in sorted({path.parent for path in labelled}):
        for path in sorted(set(folder.iterdir()) - labelled):
            if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
                findings.warn("Images with no XML file, left out", str(path))
