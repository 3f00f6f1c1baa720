"""COCO JSON."""

import math
import re
import reprlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...utils.files import write_json
from ..masks import mask_extent
from ..problems import Problems
from ..samples import Label, Sample, Source, Split
from .labelme import is_labelme
from .layout import Found, image_folders, split_named
from .lookup import Finder, pick_image
from .parsing import BAD_ENTRY, BAD_FILE, flag, listed_size, number, read_json, text

SECTIONS = ("images", "annotations", "categories")
COCO_TASKS = ("instances_", "person_keypoints_")
OTHER_COCO_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")


def find(root: Path, files: list[Path], keypoints: bool = False, sure: bool = True) -> Found:
    """Unless `sure`, a split's lone JSON counts unopened, for the reader to say what is wrong."""
    paths = [
        p for p in files if p.suffix.lower() == ".json" and not p.name.startswith(OTHER_COCO_TASKS)
    ]
    # COCO keeps keypoints in files of their own, beside those of instances.
    if not keypoints or any(path.name.startswith(COCO_TASKS[1]) for path in paths):
        paths = [path for path in paths if not path.name.startswith(COCO_TASKS[not keypoints])]
    by_split = defaultdict(list)
    for path in paths:
        if not is_labelme(path):
            by_split[split_named(*reversed(path.relative_to(root).parts))].append(path)
    found = {}
    for split, paths in by_split.items():
        if split is None and "train" in by_split:
            continue
        paths = [path for path in paths if "trainval" not in path.stem] or paths
        if len(paths) > 1 or sure:
            paths = [path for path in paths if _is_coco(path, if_unreadable=not sure)]
        if paths:
            found[split or "train"] = paths
    return found


def _is_coco(path: Path, if_unreadable: bool) -> bool:
    try:
        document = read_json(path)
    except ValueError:
        return if_unreadable
    return isinstance(document, dict) and isinstance(document.get("images"), list)


def source(labels: Path, split: str, root: Path | None) -> Source:
    subset = labels.stem.removeprefix(COCO_TASKS[0]).removeprefix(COCO_TASKS[1])
    return Source("coco", labels, image_folders(labels.parent, subset, split, root))


def read(source: Source, problems: Problems) -> Split:
    try:
        document = read_json(source.labels)
        for section in SECTIONS:
            if not isinstance(document, dict) or not isinstance(document.get(section), list):
                raise ValueError(f"it has no '{section}' list; export the labels as COCO JSON")
    except ValueError as error:
        problems.refuse(BAD_FILE, f"{source.labels}: {error}")
        return Split(source, [])
    reader = _Reader(source, document, problems)
    names, samples = reader.categories(), reader.images()
    reader.attach_annotations(names, samples)
    by_id = sorted(names, key=lambda key: (len(key), key))  # numeric order for whole numbers
    return Split(
        source, list(samples.values()), [names[key] for key in by_id], reader.keypoints, reader.ids
    )


class _Reader:
    def __init__(self, source: Source, document: dict[str, list], problems: Problems) -> None:
        self.file, self.document, self.problems = source.labels, document, problems
        self.finder = Finder(source.image_folders)
        self.keypoints: dict[str, Any] = {}
        self.ids: dict[str, int | str] = {}

    def entries(self, section: str, *required: str) -> Iterator[tuple[dict, list[str]]]:
        """Each entry that has the required fields, with their values as text."""
        for index, entry in enumerate(self.document[section]):
            try:
                if not isinstance(entry, dict):
                    raise ValueError(f"expected an object, not {reprlib.repr(entry)}")
                values = [text(entry.get(key), f"'{key}'") for key in required]
            except ValueError as error:
                self.problems.refuse(BAD_ENTRY, f"{self.file}: {section}[{index}]: {error}")
            else:
                yield entry, values

    def categories(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for entry, (key, name) in self.entries("categories", "id", "name"):
            self.ids.setdefault(name, _as_id(key))
            if entry.get("keypoints"):
                self.keypoints[name] = entry["keypoints"]
            if names.setdefault(key, name) != name:
                where = f"{self.file}: category {key} is '{names[key]}' and '{name}'"
                self.problems.refuse("Duplicate category ids", where)
        return names

    def images(self) -> dict[str, Sample]:
        samples: dict[str, Sample] = {}
        for entry, (key, name) in self.entries("images", "id", "file_name"):
            if key not in samples:
                size = listed_size(entry.get("width"), entry.get("height"))
                sample = samples[key] = Sample(self.file, name, _as_id(key), None, size)
                sample.path = pick_image(sample, self.finder.find(name), self.finder, self.problems)
            elif samples[key].listed_name == name:
                self.problems.warn("Duplicate image entries, read once", samples[key].where())
            else:
                where = f"{self.file}: image {key} is {samples[key].listed_name} and {name}"
                self.problems.refuse("Duplicate image ids", where)
        return samples

    def attach_annotations(self, names: dict[str, str], samples: dict[str, Sample]) -> None:
        seen = set()
        for entry, (image, category) in self.entries("annotations", "image_id", "category_id"):
            key = entry.get("id")
            label = Label("an annotation" if key is None else f"annotation {key}", "", [])
            if (sample := samples.get(image)) is None:
                where = f"{self.file}: {label.entry} has image_id {image}"
                self.problems.refuse("Annotations of an image that 'images' does not list", where)
                continue
            if key is not None and label.entry in seen:
                self.problems.warn("Duplicate annotation ids, renumbered", sample.where(label))
            seen.add(label.entry)
            try:
                if category not in names:
                    raise ValueError(f"category_id {category} is not among the 'categories'")
                label.name = names[category]
                self.ids[label.name] = _as_id(category)  # Of two with one name, the one in use.
                self.fill(label, entry, sample)
                sample.labels.append(label)
            except ValueError as error:
                self.problems.refuse(BAD_ENTRY, f"{sample.where(label)}: {error}")

    def fill(self, label: Label, entry: dict[str, Any], sample: Sample) -> None:
        label.segmentation = entry.get("segmentation") or None
        label.keypoints = entry.get("keypoints")
        label.crowd = flag(entry.get("iscrowd"), "'iscrowd'")
        label.difficult = flag(entry.get("ignore"), "'ignore'")
        if isinstance(area := entry.get("area"), int | float) and 0 <= area < 1e10:
            label.area = area
        bbox = entry.get("bbox")
        # Some mask tools write no box, or one of zeros.
        if (not bbox or bbox == [0, 0, 0, 0]) and (extent := mask_extent(label.segmentation)):
            label.box = extent
            self.problems.warn("Objects with no bbox, given their mask's box", sample.where(label))
        elif isinstance(bbox, list) and len(bbox) == 4:
            x, y, width, height = (number(value, "'bbox'") for value in bbox)
            label.box = [x, y, x + width, y + height]
            extras = entry.get("attributes")
            if (
                isinstance(extras, dict)
                and (degrees := number(extras.get("rotation") or 0, "'rotation'")) % 180
            ):
                label.box = _turned_extent(x + width / 2, y + height / 2, width, height, degrees)
                self.problems.warn("Boxes with a rotation, given their extent", sample.where(label))
        else:
            raise ValueError(f"'bbox' should be [x, y, width, height], not {reprlib.repr(bbox)}")


def _as_id(key: str) -> int | str:
    return int(key) if re.fullmatch("0|[1-9][0-9]{0,17}", key) else key


def _turned_extent(x: float, y: float, width: float, height: float, degrees: float) -> list[float]:
    """CVAT turns a box about its centre."""
    cos, sin = (abs(round(f(math.radians(degrees)), 12)) for f in (math.cos, math.sin))
    across, down = (width * cos + height * sin) / 2, (width * sin + height * cos) / 2
    return [x - across, y - down, x + across, y + down]


def write(folder: Path, samples: list[Sample], classes: list[str]) -> None:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, sample in enumerate(samples, 1):
        assert sample.size
        size = dict(zip(("width", "height"), sample.size, strict=True))
        images.append({"id": image_id, "file_name": sample.listed_name, **size})
        for label in sample.labels:
            x0, y0, x1, y1 = label.box
            entry = {"id": len(annotations) + 1, "image_id": image_id, "iscrowd": 0}
            entry["category_id"] = classes.index(label.name) + 1
            shape = {
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "area": label.area or (x1 - x0) * (y1 - y0),
            }
            annotations.append(entry | shape | {"segmentation": label.segmentation or []})
    categories = [{"id": index, "name": name} for index, name in enumerate(classes, 1)]
    content = {"info": {"description": "Model-labelled"}, "categories": categories}
    write_json(folder / "labels.json", content | {"images": images, "annotations": annotations})
