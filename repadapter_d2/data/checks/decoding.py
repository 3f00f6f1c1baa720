"""Check that each image decodes and has the size that its labels assume."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm

from ...ranks import all_gather
from ..depth import Extent, extent_of
from ..findings import Findings
from ..images import map_with_progress, open_image, orientation, pixels_of, read_pixels
from ..samples import Sample

QUARTER_TURNS = (5, 6, 7, 8)


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # Upright
    turned: bool
    digest: bytes
    extent: Extent | None  # Of its values, if it has over 8 bits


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
            sample.digest, sample.extent = facts.digest, facts.extent
            _compare_size(sample, facts, findings)


def _inspect(path: Path) -> ImageFacts | str:
    try:
        with open_image(path) as image:
            size, turned = image.size, orientation(image) in QUARTER_TURNS
            # Only decoding finds a cut-off file. A JPEG's small draft still reads all of it.
            is_draft = image.draft(None, (1, 1))
            pixels = pixels_of(image) if is_draft else read_pixels(path)
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        return str(error)
    width, height = (size[::-1] if turned else size) if is_draft else pixels.shape[1::-1]
    digest = hashlib.sha1(pixels.tobytes(), usedforsecurity=False).digest()
    return ImageFacts(
        (width, height), turned, digest, None if pixels.dtype == "uint8" else extent_of(pixels)
    )


def _compare_size(sample: Sample, facts: ImageFacts, findings: Findings) -> None:
    if sample.in_fractions:
        sample.scale_to(facts.size)
    elif sample.size is None:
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
