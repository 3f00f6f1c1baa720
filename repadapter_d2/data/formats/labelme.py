"""LabelMe and X-AnyLabeling: a JSON file of shapes for each image."""

import base64
import io
import re
import reprlib
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from PIL import Image
from pycocotools import mask as mask_util

from ...utils.files import write_json
from ..images import IMAGE_SUFFIXES, MAX_PIXELS
from ..masks import mask_extent, to_rle
from ..problems import Problems
from ..samples import Label, Sample, Source, Split
from .layout import Found, image_folders, split_folders
from .lookup import Finder, pick_image, walk
from .parsing import (
    BAD_ENTRY,
    BAD_FILE,
    MAX_LABELME_BYTES,
    flag,
    head,
    listed_size,
    number,
    read_json,
    text,
)

OUTLINES = ("polygon", "rotation", "quadrilateral", "oriented_rectangle")
NO_AREA = ("point", "points", "line", "linestrip")


def find(root: Path, files: list[Path]) -> Found:
    return split_folders(root, filter(is_labelme, files))


def is_labelme(path: Path) -> bool:
    """By its start, since it may embed a whole image."""
    start = head(path) if path.suffix.lower() == ".json" else b""
    keys = set(re.findall(rb'"(\w+)"\s*:', start))
    return bool(keys & {b"shapes", b"imagedata"}) and not keys & {b"images", b"annotations"}


def source(labels: Path, split: str, root: Path | None) -> Source:
    files = tuple(path for path in walk(labels) if path.suffix.lower() == ".json")
    return Source("labelme", labels, image_folders(labels, labels.name, split, root), files)


def read(source: Source, problems: Problems) -> Split:
    finder, samples = Finder(source.image_folders), []
    for path in source.files:
        name = str(path.relative_to(source.labels).with_suffix(""))
        found = finder.find(name, IMAGE_SUFFIXES)
        try:
            document = read_json(path, MAX_LABELME_BYTES)
            if not isinstance(document, dict) or not isinstance(document.get("shapes"), list):
                raise ValueError("it has no 'shapes' list")
        except ValueError as error:
            if found or is_labelme(path):
                problems.refuse(BAD_FILE, f"{path}: {error}")
            continue
        # imagePath goes stale when files are renamed, so the JSON file's own name comes first.
        listed = PureWindowsPath(str(document.get("imagePath") or name))
        found = found or finder.find((Path(name).parent / listed.as_posix()).as_posix())
        found = [image for image in found if image.name == listed.name] or found
        size = listed_size(document.get("imageWidth"), document.get("imageHeight"))
        samples.append(
            sample := Sample(path, found[0].name if found else listed.name, name, None, size)
        )
        sample.path = pick_image(sample, found, finder, problems)
        _read_shapes(document["shapes"], sample, problems)
    return Split(source, samples)


def _read_shapes(shapes: list[Any], sample: Sample, problems: Problems) -> None:
    """Shapes with one label and one group_id are one object."""
    groups: dict[tuple[str, str], list[Label]] = defaultdict(list)
    for index, shape in enumerate(shapes, 1):
        entry = f"shape {index}"
        try:
            if not isinstance(shape, dict):
                raise ValueError(f"expected an object, not {reprlib.repr(shape)}")
            kind, name = shape.get("shape_type") or "polygon", text(shape.get("label"), "'label'")
            if kind in NO_AREA or name == "__ignore__":
                where = f"{sample.where()}, {entry}: the {kind} '{name}'"
                problems.warn("Points, lines and __ignore__ shapes, left out", where)
                continue
            box, outline = _geometry(kind, shape, sample)
            label = Label(
                entry, name, box, outline, difficult=flag(shape.get("difficult"), "'difficult'")
            )
            group = shape.get("group_id")
            groups[name, entry if group in (None, "") else text(group, "'group_id'")].append(label)
        except ValueError as error:
            problems.refuse(BAD_ENTRY, f"{sample.where()}, {entry}: {error}")
    for label, *others in groups.values():
        for other in others:
            label.box = [
                *map(min, label.box[:2], other.box[:2]),
                *map(max, label.box[2:], other.box[2:]),
            ]
            label.segmentation = _union(label.segmentation, other.segmentation)
        sample.labels.append(label)


def _geometry(kind: Any, shape: dict[str, Any], sample: Sample) -> tuple[list[float], Any]:
    pairs = shape.get("points")
    if (
        not isinstance(pairs, list)
        or not pairs
        or any(not isinstance(p, list) or len(p) != 2 for p in pairs)
    ):
        raise ValueError("'points' should be a list of [x, y]")
    points = np.array([[number(value, "'points'") for value in pair] for pair in pairs])
    if kind == "circle" and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
        radius = np.linalg.norm(points[1] - points[0])
        points = points[0] + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    elif kind not in (*OUTLINES, "rectangle", "mask"):
        raise ValueError(f"a {reprlib.repr(kind)} of {len(points)} points is no shape that is read")
    x0, y0, x1, y1 = box = [*points.min(axis=0).tolist(), *points.max(axis=0).tolist()]
    if kind == "mask":
        mask = _pasted(shape.get("mask"), int(x0), int(y0), sample.size)
        return mask_extent(mask) or [x0, y0, x0, y0], mask
    return box, [
        [x0, y0, x1, y0, x1, y1, x0, y1] if kind == "rectangle" else points.ravel().tolist()
    ]


def _pasted(encoded: Any, x: int, y: int, size: tuple[int, int] | None) -> dict[str, Any]:
    """A mask shape holds a PNG of its own box."""
    if not size or size[0] * size[1] > MAX_PIXELS:
        raise ValueError("a mask needs the file's 'imageWidth' and 'imageHeight'")
    try:
        with Image.open(io.BytesIO(base64.b64decode(encoded)), formats=["PNG"]) as patch:
            canvas = Image.new("L", size)
            canvas.paste(patch.convert("L"), (x, y))
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise ValueError("its 'mask' is not a PNG in base64") from error
    return _as_text(to_rle(np.asarray(canvas) > 0, size[1], size[0]))


def _union(first: Any, second: Any) -> Any:
    if isinstance(first, list) and isinstance(second, list):
        return first + second
    size = (first if isinstance(first, dict) else second)["size"]
    # pycocotools trusts its input.
    parts = [
        x if isinstance(x, dict) else [np.clip(p, 0, max(size)).tolist() for p in x if len(p) >= 6]
        for x in (first, second)
    ]
    return _as_text(mask_util.merge([to_rle(part, *size) for part in parts if part]))


def _as_text(rle: dict[str, Any]) -> dict[str, Any]:
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def write(folder: Path, samples: list[Sample], classes: list[str]) -> None:
    for sample in samples:
        assert sample.size
        shapes = []
        for index, label in enumerate(sample.labels):
            parts = label.segmentation or [label.box]
            shape: dict[str, Any] = {
                "label": label.name,
                "group_id": index if len(parts) > 1 else None,
                "flags": {},
            }
            shape["shape_type"] = "polygon" if label.segmentation else "rectangle"
            shapes += [shape | {"points": np.reshape(part, (-1, 2)).tolist()} for part in parts]
        document = {"version": "5.0.0", "flags": {"model-labelled": True}, "shapes": shapes}
        image = {"imagePath": sample.listed_name, "imageData": None}
        size = {"imageHeight": sample.size[1], "imageWidth": sample.size[0]}
        write_json(
            folder / "images" / Path(sample.listed_name).with_suffix(".json"),
            document | image | size,
        )
