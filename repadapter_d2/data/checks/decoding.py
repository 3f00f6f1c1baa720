"""Check that each image decodes and has the size that its labels assume."""

from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm
from PIL import ExifTags

from ...ranks import all_gather
from ..findings import Findings
from ..images import map_with_progress, open_image
from ..samples import Sample

QUARTER_TURNS = (5, 6, 7, 8)


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # upright, as Detectron2 reads it
    turned: bool


def check_images(samples: list[Sample], findings: Findings) -> None:
    """Fill in missing sizes. Every rank must call this; the main one does the decoding."""
    paths = list(dict.fromkeys(sample.path for sample in samples if sample.path))
    results = []
    if comm.is_main_process():
        results = map_with_progress(_inspect, paths, "Checking images")
    inspected = dict(zip(paths, all_gather(results)[0], strict=True))
    for sample in samples:
        facts = inspected[sample.path] if sample.path else None
        if isinstance(facts, str):
            findings.refuse("Images that cannot be used", f"{sample.path}: {facts}")
        elif facts:
            _compare_size(sample, facts, findings)


def _inspect(path: Path) -> ImageFacts | str:
    try:
        with open_image(path) as image:
            if image.mode.startswith(("I", "F")):
                return "it has over 8 bits a channel, which would be clipped; convert it to 8"
            width, height = image.size
            turned = image.getexif().get(ExifTags.Base.Orientation) in QUARTER_TURNS
            # Only decoding finds a cut-off file. A JPEG's small draft still reads all of it.
            image.draft(None, (1, 1))
            image.load()
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        return str(error)
    return ImageFacts((height, width) if turned else (width, height), turned)


def _compare_size(sample: Sample, facts: ImageFacts, findings: Findings) -> None:
    if sample.size is None:
        sample.size = facts.size
        findings.warn("Images with no listed size, given the file's size", sample.where())
        if facts.turned:
            findings.warn("EXIF-turned images assumed to be labelled upright", sample.where())
    elif sample.size != facts.size:
        kind = "Images whose size is not the listed one (resized after labelling?)"
        if facts.turned and sample.size == facts.size[::-1]:
            kind = (
                "Images with an EXIF turn that the listed size ignores "
                "(remove the EXIF tag if they were labelled unturned; else swap width and height)"
            )
        sizes = "listed as {} x {}, but it is {} x {}".format(*sample.size, *facts.size)
        findings.refuse(kind, f"{sample.where()}: {sizes}")
