"""Where Detectron2's usual dataset names point, and how each is scored."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.data.datasets.pascal_voc import CLASS_NAMES as VOC_CLASSES

from ..utils.errors import UserError
from .samples import Source


class Benchmark(NamedTuple):
    source: Source
    # Must exist under the datasets folder. Folders end in a slash.
    tree: list[str]
    metadata: dict[str, Any]
    # Empty where the label files list them.
    classes: tuple[str, ...] = ()


def datasets_folder() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser().resolve()


def find_benchmark(name: str) -> Benchmark | None:
    """Return the COCO, VOC or Cityscapes split of this Detectron2 name, or None."""
    root = datasets_folder()
    if match := re.fullmatch(r"(keypoints_)?coco_(2014|2017)_(train|val)", name):
        task, subset = "person_keypoints" if match[1] else "instances", match[3] + match[2]
        tree = [f"coco/annotations/{task}_{subset}.json", f"coco/{subset}/"]
        source = Source("coco", root / tree[0], (root / tree[1],))
        return Benchmark(source, tree, {"evaluator_type": "coco", "official_coco": True})
    if match := re.fullmatch(r"voc_(2007|2012)_(train|val|trainval|test)", name):
        parts = [f"ImageSets/Main/{match[2]}.txt", "JPEGImages/", "Annotations/"]
        tree = [f"VOC{match[1]}/{part}" for part in parts]
        source = Source("voc", root / tree[0], (root / tree[1],))
        metadata = {"evaluator_type": "pascal_voc", "year": int(match[1])}
        return Benchmark(source, tree, metadata, tuple(VOC_CLASSES))
    if match := re.fullmatch(r"cityscapes_fine_instance_seg_(train|val|test)", name):
        tree = [f"cityscapes/gtFine/{match[1]}/", f"cityscapes/leftImg8bit/{match[1]}/"]
        source = Source("cityscapes", root / tree[0], (root / tree[1],))
        return Benchmark(source, tree, {"evaluator_type": "cityscapes_instance"})
    return None


def require_files(benchmarks: dict[str, Benchmark]) -> None:
    """Raise a UserError that shows the expected folder tree, if any of it is missing."""
    root = datasets_folder()
    tree = sorted({entry for benchmark in benchmarks.values() for entry in benchmark.tree})
    if missing := [entry for entry in tree if not (root / entry).exists()]:
        lines = [f"    {entry}{'   (missing)' if entry in missing else ''}" for entry in tree]
        raise UserError(
            f"Files are missing for {', '.join(benchmarks)}. Set DETECTRON2_DATASETS to the folder "
            f"that holds this tree, or give your own data with --data.\n  {root}/\n"
            + "\n".join(lines)
        )
