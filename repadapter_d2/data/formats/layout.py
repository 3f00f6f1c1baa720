"""Find the splits of a folder in the layouts that labelling tools export."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...errors import UserError
from ..samples import Source
from .lookup import walk
from .parsing import read_json

SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "train"}
SPLIT_WORDS |= {"val": "val", "valid": "val", "validation": "val"}
SPLIT_WORDS |= {"test": "test", "testing": "test"}
# In order of preference. CVAT calls its only list "default".
LIST_NAMES = {**SPLIT_WORDS, "default": "train"}
IMAGE_FOLDERS = ("images", "jpegimages", "image", "imgs", "img", "data")
COCO_TASKS = ("instances_", "person_keypoints_")
OTHER_COCO_TASKS = ("captions_", "panoptic_", "stuff_", "image_info_")
NAME_THE_FILES = "Name the files with DATASETS.TRAIN_ANNOTATIONS and DATASETS.VAL_ANNOTATIONS."
LAYOUTS = f"""Expected one of:
  annotations/instances_train2017.json, instances_val2017.json, with train2017/ and val2017/
  train/ and valid/, each with its images and one COCO JSON or its VOC XML files
  train.json and val.json, or one COCO JSON, with images/
  Annotations/, JPEGImages/ and ImageSets/Main/train.txt, val.txt
  images with a VOC XML file each
{NAME_THE_FILES}"""


def find_sources(root: Path, wanted: Sequence[str], keypoints: bool = False) -> dict[str, Source]:
    """Those of the `wanted` splits ("train", "val", "test") that exist."""
    if not root.is_dir():
        raise UserError(f"{root} is not a folder. {LAYOUTS}")
    files = list(walk(root))
    # COCO keeps keypoints in files of their own, beside those of instances.
    has = {kind for kind in COCO_TASKS if any(path.name.startswith(kind) for path in files)}
    if len(has) == 2 or not keypoints:
        files = [path for path in files if not path.name.startswith(COCO_TASKS[not keypoints])]
    found = _split_lists(files) or _json_files(root, files) or _xml_folders(root, files)
    found = {split: found[split] for split in wanted if split in found}
    for split, paths in found.items():
        if len(paths) > 1:
            names = ", ".join(str(path.relative_to(root)) for path in paths[:10])
            raise UserError(f"{root}: the {split} split may be any of {names}. {NAME_THE_FILES}")
    return {split: source_at(paths[0], split, root) for split, paths in found.items()}


def source_at(labels: Path, split: str, root: Path | None, images: Path | None = None) -> Source:
    """The source whose labels are at a known path."""
    if not labels.exists():
        raise UserError(f"The {split} labels {labels} do not exist.")
    if images and not images.is_dir():
        raise UserError(f"The {split} images {images} are not a folder.")
    folders = (images,) if images else _image_folders(labels, split, root)
    is_voc = labels.is_dir() or labels.suffix.lower() == ".txt"
    return Source("voc" if is_voc else "coco", labels, folders)


def voc_root(split_list: Path) -> Path:
    """The folder that holds Annotations/."""
    image_sets = [p for p in split_list.parents[:2] if p.name.lower() == "imagesets"]
    return (image_sets[0] if image_sets else split_list).parent


def _split_named(*names: str) -> str | None:
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+", " ".join(names))
    return next((SPLIT_WORDS[w.lower()] for w in words if w.lower() in SPLIT_WORDS), None)


def _split_lists(files: list[Path]) -> dict[str, list[Path]]:
    lists = [p for p in files if p.suffix.lower() == ".txt" and voc_root(p) != p.parent]
    lists = [p for p in lists if p.parent.name.lower() in ("main", "imagesets")]
    found: dict[str, list[Path]] = {}
    for name, split in LIST_NAMES.items():
        if paths := [path for path in lists if path.stem.lower() == name]:
            found.setdefault(split, paths)
    return found


def _json_files(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    by_split = defaultdict(list)
    for path in files:
        if path.suffix.lower() == ".json" and not path.name.startswith(OTHER_COCO_TASKS):
            by_split[_split_named(*reversed(path.relative_to(root).parts))].append(path)
    has_xml = any(path.suffix.lower() == ".xml" for path in files)
    found = {}
    for split, paths in by_split.items():
        if split is None and "train" in by_split:
            continue
        paths = [path for path in paths if "trainval" not in path.stem] or paths
        # A lone candidate is left to the reader, which can say what is wrong with it.
        if len(paths) > 1 or has_xml:
            paths = [path for path in paths if _is_coco(path, if_unreadable=not has_xml)]
        if paths:
            found[split or "train"] = paths
    return found


def _is_coco(path: Path, if_unreadable: bool) -> bool:
    try:
        document = read_json(path)
    except ValueError:
        return if_unreadable
    return isinstance(document, dict) and "images" in document


def _xml_folders(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    parents = {path.parent for path in files if path.suffix.lower() == ".xml"}
    found = defaultdict(set)
    for parent in parents:
        parts = parent.relative_to(root).parts
        depth = next((i for i, part in enumerate(parts, 1) if _split_named(part)), 0)
        found[_split_named(*parts) or "train"].add(root.joinpath(*parts[:depth]))
    if root in found.get("train", ()):  # XML files outside of split folders: is it all one split?
        return {"train": sorted(set().union(*found.values()))}
    return {split: sorted(folders) for split, folders in found.items()}


def _subfolders(folder: Path) -> list[Path]:
    try:
        return sorted(p for p in folder.iterdir() if p.is_dir() and not p.name.startswith("."))
    except OSError:
        return []


def _image_folders(labels: Path, split: str, root: Path | None) -> tuple[Path, ...]:
    """Likely folders, best first. Never another split's, where the same names may recur."""
    if labels.is_dir():
        start = labels
    else:
        start = voc_root(labels) if labels.suffix.lower() == ".txt" else labels.parent
    bases = [start, *(p for p in start.parents if root and p.is_relative_to(root))]
    if start.name.lower() in ("annotations", "labels"):
        bases.append(start.parent)
    subset = labels.stem.removeprefix(COCO_TASKS[0]).removeprefix(COCO_TASKS[1])
    split = _split_named(labels.stem, start.name) or split
    folders = []
    for base in bases:
        children = _subfolders(base)
        usual = [child for child in children if child.name.lower() in IMAGE_FOLDERS]
        nested = children + [folder for child in usual for folder in _subfolders(child)]
        own = [p for p in nested if p.name == subset]
        own += [p for p in nested if _split_named(p.name) == split]
        own += [p for each in own for p in _subfolders(each) if p.name.lower() in IMAGE_FOLDERS]
        # Only as a last resort, since folders of masks and previews repeat the images' names.
        others = [] if own or usual else [p for p in children if not _split_named(p.name)]
        folders += [*own, *usual, base, *others]
    return tuple(dict.fromkeys(folders))
