"""Where a YOLO set keeps its splits, images, label files and class names."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UserError
from ..images import IMAGE_SUFFIXES
from ..problems import Problems
from ..samples import Source
from .layout import SPLIT_WORDS, Found, split_folders, split_named
from .lookup import Finder, walk
from .parsing import MAX_LIST_BYTES, MAX_YOLO_BYTES, head, read_bytes, read_lines, text

YAML_SUFFIXES = (".yaml", ".yml")
NAMES_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")


def find(root: Path, files: list[Path]) -> Found:
    """By its YAML, else by Darknet's lists, else by the folders that hold labelled images."""
    found: Found = defaultdict(list)
    yamls = [p for p in files if p.suffix.lower() in YAML_SUFFIXES]
    for path in [root] if root.is_file() else [p for p in yamls if p.name == "data.yaml"] or yamls:
        for split in _splits(path) if root.is_file() or _is_yolo(path) else ():
            found[split].append(path)
    if found:
        return found
    present = set(files)
    labelled = [p for p in files if _is_image(p) and any(x in present for x in _label_files(p))]
    if not any(re.match(rb"\W*\d[\d.]*(\s+-?[\d.,e-]+){4}", head(label_file(p))) for p in labelled):
        return {}
    for path in files:
        if path.suffix == ".txt" and path.stem in SPLIT_WORDS and _is_list(path):
            found[SPLIT_WORDS[path.stem]].append(path)
    return found or split_folders(root, labelled)


def source(labels: Path, split: str, root: Path | None) -> Source:
    if labels.suffix.lower() in YAML_SUFFIXES:
        about = read_yaml(labels)
        entries = _splits(labels).get(split, [])
        places = [
            _resolve(str(entry), labels, str(about.get("path", "")), len(entries) > 1)
            for entry in entries
        ]
        images = [image for place in places for image in _images(place, labels.parent)]
    elif labels.is_dir():
        # Folders in which nothing is labelled hold previews or spare images, not backgrounds.
        everything = _images(labels, labels)
        folders = {image.parent for image in everything if label_file(image).is_file()}
        images = [image for image in everything if image.parent in folders]
    else:
        images = _images(labels, root or labels.parent)
    top = root if root and root.is_dir() else labels.parent
    return Source("yolo", labels, (top,), tuple(dict.fromkeys(images)))


def class_names(about: dict[str, Any], source: Source, problems: Problems) -> dict[int, str]:
    """Empty if there are none, and then the classes are named by their numbers."""
    file, names = source.labels, about.get("names")
    try:
        if not names and source.files:
            top, first = source.image_folders[0], source.files[0]
            near = [label_file(first).parent, *first.parents, top / "labels", top / "data"]
            places = [
                folder / name
                for folder in near
                for name in NAMES_FILES
                if folder.is_relative_to(top)
            ]
            if found := next(filter(Path.is_file, places), None):
                file, names = found, read_lines(found, MAX_YOLO_BYTES)
        if not names:
            problems.warn(
                "No class names (data.yaml, classes.txt), so they are numbered", str(file)
            )
            return {}
        if not isinstance(names, list | dict):
            raise ValueError("'names' should be a list, or a mapping from numbers")
        pairs = names.items() if isinstance(names, dict) else enumerate(names)
        return {
            int(i): text(name, f"name {i}")
            for i, name in pairs
            if not isinstance(name, str) or name.strip()
        }
    except ValueError as error:
        raise UserError(f"Cannot read the class names in {file}: {error}") from error


def read_yaml(path: Path) -> dict[str, Any]:
    """Every value stays text: a class named `no`, and a `download` script, which never runs."""
    try:
        about = yaml.load(read_bytes(path, MAX_YOLO_BYTES), yaml.BaseLoader)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    return about if isinstance(about, dict) else {}


def _is_yolo(path: Path) -> bool:
    if path.stem.lower() in ("data", "dataset"):
        return True
    return bool(re.search(rb"^(names|nc)\s*:", head(path), re.MULTILINE))


def _splits(path: Path) -> dict[str, list[str]]:
    found = {}
    for key, value in read_yaml(path).items():
        entries = [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]
        if key in SPLIT_WORDS and (
            entries := [x for x in entries if x not in ("", "~", "null", "None")]
        ):
            found[SPLIT_WORDS[key]] = entries
    return found


def _resolve(entry: str, file: Path, base: str, several: bool) -> Path:
    """Beside the YAML first, since its paths may be those of another machine or another copy."""
    parts, folder = entry.replace("\\", "/").split("/"), file.parent / base.replace("\\", "/")
    is_foreign = parts[0] in ("", "..") or ":" in parts[0]
    tails = [
        "/".join(parts[start:]) for start in range(is_foreign, len(parts) if is_foreign else 1)
    ]
    # A tail that has lost the split's name could be another split's folder.
    tails = [tail for tail in tails if split_named(tail) or not split_named(entry)]
    guesses = [*(file.parent / tail for tail in tails), folder / "/".join(parts)]
    guesses += [file.parent / folder.name / tail for tail in tails]
    # Beside the YAML may lie only one of several sets, and a real ../ leads elsewhere on purpose.
    if several or parts[0] == "..":
        guesses.insert(0, folder / "/".join(parts))
    if found := next(filter(os.path.exists, guesses), None):
        return Path(os.path.normpath(found))
    raise UserError(f"{file} lists {entry}, which does not exist. Mend or remove that line.")


def _images(place: Path, root: Path) -> list[Path]:
    if place.is_dir():
        return [path for path in walk(place) if _is_image(path)]
    try:
        lines = [line.strip() for line in read_lines(place, MAX_LIST_BYTES) if line.strip()]
    except ValueError as error:
        raise UserError(f"Cannot read {place}: {error}") from error
    finder = Finder([place.parent, root])
    found = [finder.find(line) or _absolute(line) for line in lines]
    if missing := [line for line, paths in zip(lines, found, strict=True) if len(paths) != 1]:
        raise UserError(f"{place} lists {len(missing)} missing images, such as {missing[0][:200]}")
    return [path for (path,) in found]


def _absolute(line: str) -> list[Path]:
    return [Path(line)] if Path(line).is_absolute() and Path(line).is_file() else []


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _is_list(path: Path) -> bool:
    return head(path).partition(b"\n")[0].strip().decode("latin1").endswith(IMAGE_SUFFIXES)


def _label_files(image: Path) -> list[Path]:
    """Under labels/ in place of the last images/, as Ultralytics has it, or beside the image."""
    beside = image.with_suffix(".txt")
    parts = list(beside.parts)
    if places := [
        index for index, part in enumerate(parts[:-1]) if part.lower() in ("images", "jpegimages")
    ]:
        above, below = parts[: places[-1]], parts[places[-1] + 1 :]
        return [Path(*above, "labels", *below), Path(*above, "Labels", *below), beside]
    return [beside]


def label_file(image: Path) -> Path:
    places = _label_files(image)
    return next(filter(Path.exists, places), places[0])
