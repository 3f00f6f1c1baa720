"""Read VOC XML files: those that a split list names, or all in a folder."""

from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from ..findings import Findings
from ..images import IMAGE_SUFFIXES
from ..samples import Label, Sample, Source, Split
from .layout import voc_root
from .lookup import Finder, pick_image, walk
from .parsing import MAX_LIST_BYTES, MAX_XML_BYTES, flag, listed_size, number, read_bytes, text

BAD_FILE = "Label files that cannot be read"


def read_voc(source: Source, findings: Findings) -> Split:
    if source.labels.is_dir():
        paths = [path for path in walk(source.labels) if path.suffix.lower() == ".xml"]
        files = {path: str(path.relative_to(source.labels).with_suffix("")) for path in paths}
    else:
        files = _listed_files(source.labels, findings)
    finder = Finder(source.image_folders)
    samples = []
    for path, name in files.items():
        try:
            root = _parse(path)
        except ValueError as error:
            findings.refuse(BAD_FILE, f"{path}: {error}")
            continue
        # <filename> goes stale when files are renamed, so the XML file's own name comes first.
        listed = PureWindowsPath((root.findtext("filename") or "").strip()).name
        found = finder.find(name, IMAGE_SUFFIXES) or (finder.find(listed) if listed else [])
        found = [image for image in found if image.name == listed] or found
        size = listed_size(root.findtext("size/width"), root.findtext("size/height"))
        sample = Sample(path, found[0].name if found else listed or name, name, None, size)
        sample.path = pick_image(sample, found, finder, findings)
        for index, node in enumerate(root.iter("object"), 1):
            try:
                sample.labels.append(_label(node, f"object {index}"))
            except ValueError as error:
                findings.refuse("Entries that cannot be read", f"{path}: object {index}: {error}")
        samples.append(sample)
    return Split(source, samples)


def _listed_files(split_list: Path, findings: Findings) -> dict[Path, str]:
    try:
        lines = read_bytes(split_list, MAX_LIST_BYTES).decode("utf-8-sig").splitlines()
    except ValueError as error:
        cause = "it is not UTF-8 text" if isinstance(error, UnicodeError) else error
        findings.refuse(BAD_FILE, f"{split_list}: {cause}")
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
            findings.refuse("Listed images whose XML file is missing from Annotations/", where)
        elif found[0] in files:
            findings.warn("Duplicate image entries, read once", where)
        else:
            files[found[0]] = name
    return files


def _parse(path: Path) -> Element:
    try:
        root = ElementTree.fromstring(read_bytes(path, MAX_XML_BYTES))
    except DefusedXmlException as error:
        raise ValueError("it declares an XML entity, and entities are not expanded") from error
    except (ParseError, LookupError) as error:
        raise ValueError(f"it is not valid XML: {error}") from error
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise ValueError(f"it starts with <{root.tag}>, not VOC's <annotation>")
    return root


def _label(node: Element, entry: str) -> Label:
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
