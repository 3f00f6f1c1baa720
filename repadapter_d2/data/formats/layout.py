"""How labelling tools lay out splits and their images, whatever the format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "train"}
SPLIT_WORDS |= {"val": "val", "valid": "val", "validation": "val"}
SPLIT_WORDS |= {"test": "test", "testing": "test"}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
#: Each split's candidates. More than one is ambiguous.
Found = dict[str, list[Path]]


def split_named(*names: str) -> str | None:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", " ".join(names))
    return next((SPLIT_WORDS[w.lower()] for w in words if w.lower() in SPLIT_WORDS), None)


def split_folders(root: Path, files: Iterable[Path]) -> Found:
    """The folder of each split, for formats that have a file for each image."""
    parents = {path.parent for path in files}
    found = defaultdict(set)
    for parent in parents:
        parts = parent.relative_to(root).parts
        depth = next((i for i, part in enumerate(parts, 1) if split_named(part)), 0)
        found[split_named(*parts) or "train"].add(root.joinpath(*parts[:depth]))
    if root in found.get("train", ()):  # Files outside of split folders: is it all one split?
        return {"train": sorted(set().union(*found.values()))}
    return {split: sorted(folders) for split, folders in found.items()}


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))
    except OSError:
        return []


def image_folders(start: Path, stem: str, split: str, root: Path | None) -> tuple[Path, ...]:
    """Likely folders for the labels `stem` in `start`, best first.

    Never another split's, where the same names may recur.
    """
    bases = [start, *(p for p in start.parents if root and p.is_relative_to(root))]
    if start.name.lower() in ("annotations", "labels"):
        bases.append(start.parent)
    split = split_named(stem, start.name) or split
    folders = []
    for base in bases:
        children = _subfolders(base)
        usual = [child for child in children if child.name.lower() in IMAGE_FOLDERS]
        nested = children + [folder for child in usual for folder in _subfolders(child)]
        own = [p for p in nested if p.name == stem]
        own += [p for p in nested if split_named(p.name) == split]
        own += [p for each in own for p in _subfolders(each) if p.name.lower() in IMAGE_FOLDERS]
        # Only as a last resort, since folders of masks and previews repeat the images' names.
        others = [] if own or usual else [p for p in children if not split_named(p.name)]
        folders += [*own, *usual, base, *others]
    return tuple(dict.fromkeys(folders))
