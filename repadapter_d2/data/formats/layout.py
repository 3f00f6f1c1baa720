"""How labelling tools lay out splits and their images, whatever the format."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from .lookup import subfolders

#: The split that each word in a file or folder's name stands for, preferred words first.
SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "trainval": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}
#: Words too common to mean a split within a longer name. CVAT calls its only subset "default".
SPLIT_NAMES = SPLIT_WORDS | {
    "default": "train",
    "validate": "val",
    "eval": "val",
    "evaluation": "val",
    "dev": "val",
}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")

#: The files or folders that may hold each split's labels. More than one is ambiguous.
Candidates = dict[str, list[Path]]


def words_of(name: str) -> list[str]:
    """Split a file or folder's name into lower-case words, at case changes and at non-letters."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def split_named(*names: str) -> str | None:
    """Return the split that the first split word in `names` stands for, if there is one."""
    words = words_of(" ".join(names))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)


def split_folders(root: Path, files: Iterable[Path]) -> Candidates:
    """Return the folder of each split, for formats that have a label file for each image."""
    found = defaultdict(set)
    for parent in {path.parent for path in files}:
        parts = parent.relative_to(root).parts
        depth = next((depth for depth, part in enumerate(parts, 1) if split_named(part)), 0)
        found[split_named(*parts) or "train"].add(root.joinpath(*parts[:depth]))
    # With files both in and outside of split folders, it is unclear what to train on.
    if root in found.get("train", ()):
        return {"train": sorted(set().union(*found.values()))}
    return {split: sorted(folders) for split, folders in found.items()}


def image_folders(start: Path, stem: str, split: str, root: Path | None) -> tuple[Path, ...]:
    """Return the folders that may hold a split's images, likeliest first.

    Another split's folder is never among them, since the same file names may recur there.

    Args:
        start: the folder of the labels. The search goes up from there as far as `root`.
        stem: the name of the label file or folder, which the image folder may share.
    """
    bases = [start, *(parent for parent in start.parents if root and parent.is_relative_to(root))]
    if start.name.lower() in ("annotations", "labels"):
        bases.append(start.parent)
    split = split_named(stem, start.name) or split
    folders = []
    for base in bases:
        children = subfolders(base)
        usual = _with_usual_names(children)
        nearby = children + [folder for child in usual for folder in subfolders(child)]
        of_split = [folder for folder in nearby if folder.name == stem]
        of_split += [folder for folder in nearby if split_named(folder.name) == split]
        of_split += [each for folder in of_split for each in _with_usual_names(subfolders(folder))]
        folders += [*of_split, *usual, base]
        # Only as a last resort, since folders of masks and previews repeat the images' names.
        if not of_split and not usual:
            folders += [folder for folder in children if not split_named(folder.name)]
    return tuple(dict.fromkeys(folders))


def _with_usual_names(folders: list[Path]) -> list[Path]:
    return [folder for folder in folders if folder.name.lower() in IMAGE_FOLDERS]
