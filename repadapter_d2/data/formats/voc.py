"""VOC XML: the files that a split list names, or all in a folder."""

import re
from pathlib import Path, PureWindowsPath
from typing import Any

from lxml import etree

from ..images import IMAGE_SUFFIXES
from ..problems import Problems
from ..samples import Label, Sample, Source, Split
from .layout import SPLIT_WORDS, Found, image_folders, split_folders
from .lookup import Finder, pick_image, walk
from .parsing import (
    BAD_ENTRY,
    BAD_FILE,
    MAX_LIST_BYTES,
    MAX_XML_BYTES,
    flag,
    head,
    listed_size,
    number,
    read_bytes,
    read_lines,
    text,
)

# In order of preference. CVAT calls its only list "default".
LIST_NAMES = {**SPLIT_WORDS, "default": "train"}


def find_lists(files: list[Path]) -> Found:
    lists = [p for p in files if p.suffix.lower() == ".txt" and voc_root(p) != p.parent]
    lists = [p for p in lists if p.parent.name.lower() in ("main", "imagesets")]
    found: dict[str, list[Path]] = {}
    for name, split in LIST_NAMES.items():
        if paths := [path for path in lists if path.stem.lower() == name]:
            found.setdefault(split, paths)
    return found


def find(root: Path, files: list[Path]) -> Found:
    xml = [path for path in files if is_xml(path)]
    return split_folders(root, (p for p in xml if re.search(rb"<(\w+:)?annotation\b", head(p))))


def is_xml(path: Path) -> bool:
    # GIS programs leave such sidecars beside the images that they open.
    return path.suffix.lower() == ".xml" and not path.name.lower().endswith(".aux.xml")


def voc_root(split_list: Path) -> Path:
    """The folder that holds Annotations/."""
    image_sets = [p for p in split_list.parents[:2] if p.name.lower() == "imagesets"]
    return (image_sets[0] if image_sets else split_list).parent


def source(labels: Path, split: str, root: Path | None) -> Source:
    start = labels if labels.is_dir() else voc_root(labels)
    return Source("voc", labels, image_folders(start, labels.stem, split, root))


def read(source: Source, problems: Problems) -> Split:
    if source.labels.is_dir():
        paths = [path for path in walk(source.labels) if is_xml(path)]
        files = {path: str(path.relative_to(source.labels).with_suffix("")) for path in paths}
    else:
        files = _listed_files(source.labels, problems)
    finder = Finder(source.image_folders)
    samples = []
    for path, name in files.items():
        try:
            root = _parse(path)
        except ValueError as error:
            problems.refuse(BAD_FILE, f"{path}: {error}")
            continue
        if root.tag != "annotation":
            where = f"{path}: it starts with <{root.tag}>, not VOC's <annotation>"
            if source.labels.is_dir() and not finder.find(name, IMAGE_SUFFIXES):
                problems.warn("XML files of another kind, left out", where)
            else:
                problems.refuse(BAD_FILE, where)
            continue
        # <filename> goes stale when files are renamed, so the XML file's own name comes first.
        listed = PureWindowsPath((root.findtext("filename") or "").strip()).name
        found = finder.find(name, IMAGE_SUFFIXES) or (finder.find(listed) if listed else [])
        found = [image for image in found if image.name == listed] or found
        size = listed_size(root.findtext("size/width"), root.findtext("size/height"))
        sample = Sample(path, found[0].name if found else listed or name, name, None, size)
        sample.path = pick_image(sample, found, finder, problems)
        for index, node in enumerate(root.iter("object"), 1):
            try:
                sample.labels.append(_label(node, f"object {index}"))
            except ValueError as error:
                problems.refuse(BAD_ENTRY, f"{path}: object {index}: {error}")
        samples.append(sample)
    return Split(source, samples)


def _listed_files(split_list: Path, problems: Problems) -> dict[Path, str]:
    try:
        lines = read_lines(split_list, MAX_LIST_BYTES)
    except ValueError as error:
        problems.refuse(BAD_FILE, f"{split_list}: {error}")
        return {}
    root = voc_root(split_list)
    finder = Finder([root / "Annotations", root / "annotations", root])
    files: dict[Path, str] = {}
    for line_number, line in enumerate(lines, 1):
        if not (name := line.strip()):
            continue
        found = finder.find(name, [".xml"])
        if not found and name.lower().endswith((*IMAGE_SUFFIXES, ".xml")):
            name = name.rpartition(".")[0]
            found = finder.find(name, [".xml"])
        where = f"{split_list}, line {line_number}: {name[:200]}.xml"
        if len(found) != 1:
            problems.refuse("Listed images whose XML file is missing from Annotations/", where)
        elif found[0] in files:
            problems.warn("Duplicate image entries, read once", where)
        else:
            files[found[0]] = name
    return files


def _parse(path: Path) -> Any:
    # Python's own parser cannot read multi-byte encodings such as GB2312.
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    try:
        root = etree.fromstring(read_bytes(path, MAX_XML_BYTES), parser)
    except etree.XMLSyntaxError as error:
        raise ValueError(f"it is not valid XML: {error.msg}") from error
    if (declared := root.getroottree().docinfo.internalDTD) is not None and declared.entities():
        raise ValueError("it declares an XML entity, and entities are not expanded")
    for node in root.iter(etree.Element):
        node.tag = node.tag.rpartition("}")[2].rpartition(":")[2].lower()
    return root


def _label(node: Any, entry: str) -> Label:
    if len(boxes := node.findall("bndbox")) != 1:
        raise ValueError(f"expected one <bndbox>, found {len(boxes)}")
    tags = ("xmin", "ymin", "xmax", "ymax")
    box = [number(boxes[0].findtext(tag), f"<{tag}>") for tag in tags]
    # VOC counts pixels from 1 and includes both ends, so the lower end moves down by one. Reversed
    # boxes, stray clicks (equal ends) and fractions of the image stay so, for the checker to find.
    for low, high in ((0, 2), (1, 3)):
        if box[low] != box[high] and max(box) > 1:
            box[low if box[low] < box[high] else high] -= 1
    difficult = flag(node.findtext("difficult"), "<difficult>")
    return Label(entry, text(node.findtext("name"), "<name>"), box, difficult=difficult)
