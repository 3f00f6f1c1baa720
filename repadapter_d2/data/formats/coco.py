"""Read a COCO JSON."""

import re
import reprlib
from collections.abc import Iterator
from typing import Any

from ..findings import Findings
from ..masks import mask_extent
from ..samples import Label, Sample, Source, Split
from .lookup import Finder, pick_image
from .parsing import flag, listed_size, number, read_json, text

SECTIONS = ("images", "annotations", "categories")
BAD_ENTRY = "Entries that cannot be read"


def read_coco(source: Source, findings: Findings) -> Split:
    try:
        document = read_json(source.labels)
        for section in SECTIONS:
            if not isinstance(document, dict) or not isinstance(document.get(section), list):
                raise ValueError(f"it has no '{section}' list; export the labels as COCO JSON")
    except ValueError as error:
        findings.refuse("Label files that cannot be read", f"{source.labels}: {error}")
        return Split(source, [])
    reader = _Reader(source, document, findings)
    names, samples = reader.categories(), reader.images()
    reader.attach_annotations(names, samples)
    by_id = sorted(names, key=lambda key: (len(key), key))  # numeric order for whole numbers
    return Split(source, list(samples.values()), [names[key] for key in by_id], reader.keypoints)


class _Reader:
    def __init__(self, source: Source, document: dict[str, list], findings: Findings) -> None:
        self.file, self.document, self.findings = source.labels, document, findings
        self.finder = Finder(source.image_folders)
        self.keypoints: dict[str, Any] = {}

    def entries(self, section: str, *required: str) -> Iterator[tuple[dict, list[str]]]:
        """Each entry that has the required fields, with their values as text."""
        for index, entry in enumerate(self.document[section]):
            try:
                if not isinstance(entry, dict):
                    raise ValueError(f"expected an object, not {reprlib.repr(entry)}")
                values = [text(entry.get(key), f"'{key}'") for key in required]
            except ValueError as error:
                self.findings.refuse(BAD_ENTRY, f"{self.file}: {section}[{index}]: {error}")
            else:
                yield entry, values

    def categories(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for entry, (key, name) in self.entries("categories", "id", "name"):
            if entry.get("keypoints"):
                self.keypoints[name] = entry["keypoints"]
            if names.setdefault(key, name) != name:
                where = f"{self.file}: category {key} is '{names[key]}' and '{name}'"
                self.findings.refuse("Duplicate category ids", where)
        return names

    def images(self) -> dict[str, Sample]:
        samples: dict[str, Sample] = {}
        for entry, (key, name) in self.entries("images", "id", "file_name"):
            if key not in samples:
                image_id = int(key) if re.fullmatch("0|[1-9][0-9]{0,17}", key) else key
                size = listed_size(entry.get("width"), entry.get("height"))
                sample = samples[key] = Sample(self.file, name, image_id, None, size)
                sample.path = pick_image(sample, self.finder.find(name), self.finder, self.findings)
            elif samples[key].listed_name == name:
                self.findings.warn("Duplicate image entries, read once", samples[key].where())
            else:
                where = f"{self.file}: image {key} is {samples[key].listed_name} and {name}"
                self.findings.refuse("Duplicate image ids", where)
        return samples

    def attach_annotations(self, names: dict[str, str], samples: dict[str, Sample]) -> None:
        seen = set()
        for entry, (image, category) in self.entries("annotations", "image_id", "category_id"):
            key = entry.get("id")
            label = Label("an annotation" if key is None else f"annotation {key}", "", [])
            if (sample := samples.get(image)) is None:
                where = f"{self.file}: {label.entry} has image_id {image}"
                self.findings.refuse("Annotations of an image that 'images' does not list", where)
                continue
            if key is not None and label.entry in seen:
                self.findings.warn("Duplicate annotation ids, renumbered", sample.where(label))
            seen.add(label.entry)
            try:
                if category not in names:
                    raise ValueError(f"category_id {category} is not among the 'categories'")
                label.name = names[category]
                self.fill(label, entry, sample)
                sample.labels.append(label)
            except ValueError as error:
                self.findings.refuse(BAD_ENTRY, f"{sample.where(label)}: {error}")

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
            self.findings.warn("Objects with no bbox, given their mask's box", sample.where(label))
        elif isinstance(bbox, list) and len(bbox) == 4:
            x, y, width, height = (number(value, "'bbox'") for value in bbox)
            label.box = [x, y, x + width, y + height]
        else:
            raise ValueError(f"'bbox' should be [x, y, width, height], not {reprlib.repr(bbox)}")
