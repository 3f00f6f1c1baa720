"""Find out which label format a folder holds, and where its splits are."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...utils.errors import UserError
from ..samples import Source
from . import cityscapes, coco, labelme, voc, yolo
from .layout import Found
from .lookup import walk
from .parsing import head

FORMATS: dict[str, Any] = {"coco": coco, "voc": voc, "yolo": yolo, "labelme": labelme}
READERS = {name: format.read for name, format in {**FORMATS, "cityscapes": cityscapes}.items()}

NAME_THE_FILES = "Name the files with DATASETS.TRAIN_ANNOTATIONS and DATASETS.VAL_ANNOTATIONS."
LAYOUTS = f"""Expected one of:
  annotations/instances_train2017.json, instances_val2017.json, with train2017/ and val2017/
  train/ and valid/, each with its images and one COCO JSON
  train.json and val.json, or one COCO JSON, with images/
  Annotations/, JPEGImages/ and ImageSets/Main/train.txt, val.txt
  YOLO's data.yaml or classes.txt, with images/ and labels/
  images with a VOC XML or a LabelMe JSON file each
{NAME_THE_FILES}"""
#: Formats that are not read: an ending, what such a file starts with, and what to do.
FOREIGN = [
    (".xml", b"<annotations", "CVAT XML. In CVAT, export as COCO 1.0"),
    (".json", b"_via_", "VIA's format. In VIA, export the annotations as COCO"),
    (".json", b'"shape_attributes"', "VIA's format. In VIA, export the annotations as COCO"),
    (".csv", b"region_shape", "VIA's CSV. In VIA, export the annotations as COCO"),
    (".csv", b"", "CSV. Export the labels as COCO JSON, VOC XML or YOLO"),
]


def find_sources(root: Path, wanted: Sequence[str], keypoints: bool = False) -> dict[str, Source]:
    """Those of the `wanted` splits ("train", "val", "test") that exist."""
    if not root.is_dir() and not (root.is_file() and root.suffix.lower() in yolo.YAML_SUFFIXES):
        raise UserError(f"{root} is neither a folder nor YOLO's YAML. {LAYOUTS}")
    name, found = _recognise(root, keypoints)
    found = {split: found[split] for split in wanted if split in found}
    for split, paths in found.items():
        if len(paths) > 1:
            names = ", ".join(str(path.relative_to(root)) for path in paths[:10])
            raise UserError(f"{root}: the {split} split may be any of {names}. {NAME_THE_FILES}")
    return {split: FORMATS[name].source(paths[0], split, root) for split, paths in found.items()}


def _recognise(root: Path, keypoints: bool) -> tuple[str, Found]:
    """Of several formats in one folder: VOC's lists, then COCO, then the others in their order."""
    files = list(walk(root))
    if found := voc.find_lists(files):
        return "voc", found
    others = ((name, FORMATS[name].find(root, files)) for name in FORMATS if name != "coco")
    rival = next((each for each in others if each[1]), None)
    foreign = [
        (p, x)
        for end, start, x in FOREIGN
        for p in files
        if p.suffix.lower() == end and start in head(p)
    ]
    # A CSV may be mere notes, beside a COCO file whose own fault should be told.
    sure = bool(rival) or any(path.suffix.lower() == ".json" for path, _ in foreign)
    if found := coco.find(root, files, keypoints, sure):
        return "coco", found
    if foreign and not rival:
        raise UserError("The labels cannot be read: {} is {}.".format(*foreign[0]))
    return rival or ("coco", {})


def source_at(labels: Path, split: str, root: Path | None) -> Source:
    """The source whose labels are at a known path."""
    if not labels.exists():
        raise UserError(f"The {split} labels {labels} do not exist.")
    name = "coco"
    if labels.is_dir():
        files = list(walk(labels))
        name = next((n for n in FORMATS if n != "coco" and FORMATS[n].find(labels, files)), "voc")
    elif labels.suffix.lower() in yolo.YAML_SUFFIXES:
        name = "yolo"
    elif labels.suffix.lower() == ".txt":
        has_xml = any(map(voc.is_xml, walk(voc.voc_root(labels))))
        name = "voc" if has_xml else "yolo"
    return FORMATS[name].source(labels, split, root)
