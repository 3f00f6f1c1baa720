"""Recognise pre-labels (predictions saved as labels) that nobody has corrected yet."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..utils.errors import UserError
from ..utils.names import normalize_class_name
from ..utils.output_marker import read_marker, write_marker
from .samples import Sample

#: Where `predict --labels` puts the pre-labels, within its output folder.
DATASET_FOLDER = "dataset"
#: A box that moved by at most this many pixels is unchanged: labelling tools round when they save.
ROUNDING_TOLERANCE = 1.0

#: One object as it was pre-labelled: its class name, x0, y0, x1 and y1.
Prelabel = list[Any]


def label_folder(root: Path) -> Path:
    """Return where the labels of `root` are: in the output of `predict`, only in dataset/."""
    if read_marker(root).get("kind") != "predict":
        return root
    if not (root / DATASET_FOLDER).is_dir():
        raise UserError(
            f"{root} is the output of `predict`, and has no pre-labels. Predict with --labels, or "
            "add --resume to the same command if it was stopped."
        )
    if more := sorted(path.name for path in root.glob(f"{DATASET_FOLDER}-[0-9]*") if path.is_dir()):
        raise UserError(
            f"{root} has pre-labels in {', '.join([DATASET_FOLDER, *more])}. Give each of those "
            "folders its own --data."
        )
    return root / DATASET_FOLDER


def record_prelabels(folder: Path, samples: Iterable[Sample]) -> None:
    """Mark `folder` as pre-labels, and store each image's objects as the model gave them."""
    images = [
        {
            "file": sample.path.name,
            "sha256": _hash_file(sample.path),
            "objects": [[label.name, *label.box] for label in sample.labels],
        }
        for sample in samples
        if sample.path
    ]
    write_marker(folder, "prelabels", images=images)


def unchanged_prelabels(samples: Iterable[Sample]) -> list[Sample]:
    """Return those of the checked samples whose labels are still the ones that a model made.

    They are recognised in any format and under any file name, while the images or the labels stay
    within the folder that `predict` wrote.
    """
    recorded: dict[Path, dict[str, list[Prelabel]]] = {}
    unchanged = []
    for sample in samples:
        if not sample.path:
            continue
        for folder in {*sample.path.absolute().parents, *sample.label_file.absolute().parents}:
            if folder not in recorded:
                recorded[folder] = _read_prelabels(folder)
            if _is_unchanged(sample, sample.path, recorded[folder]):
                unchanged.append(sample)
                break
    return unchanged


def _read_prelabels(folder: Path) -> dict[str, list[Prelabel]]:
    """Return the objects that `folder` recorded for each image, by file name and by hash."""
    images = read_marker(folder).get("images", [])
    return {image[key]: image["objects"] for image in images for key in ("file", "sha256")}


def _is_unchanged(sample: Sample, image: Path, recorded: dict[str, list[Prelabel]]) -> bool:
    """Return whether the sample's labels equal the pre-labels recorded for its image."""
    if not recorded:
        return False
    versions = [recorded[key] for key in (image.name, _hash_file(image)) if key in recorded]
    return any(_same_objects(sample, objects) for objects in versions)


def _same_objects(sample: Sample, objects: list[Prelabel]) -> bool:
    """Return whether the sample's labels are `objects`, in any order."""
    remaining = list(objects)
    for label in sample.labels:
        name = normalize_class_name(label.name)
        distances = [
            (max(abs(old - new) for old, new in zip(box, label.box, strict=True)), index)
            for index, (old_name, *box) in enumerate(remaining)
            if normalize_class_name(old_name) == name
        ]
        if not distances or min(distances)[0] > ROUNDING_TOLERANCE:
            return False
        del remaining[min(distances)[1]]
    return not remaining


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
