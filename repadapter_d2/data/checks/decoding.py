"""Check that each image decodes and has the size that its labels assume."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from detectron2.utils import comm

from ...utils.comm import all_gather
from ..bit_depth import Extent, extent_of
from ..images import (
    map_with_progress,
    read_preview,
)
from ..problems import Problems
from ..samples import Sample


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # Upright
    turned: bool
    digest: bytes
    extent: Extent | None  # Of its values, if it has over 8 bits


def check_images(samples: list[Sample], problems: Problems) -> None:
    """Fill in missing sizes. Every rank must call this; the main one does the decoding."""
    paths = list(dict.fromkeys(sample.path for sample in samples if sample.path))
    results = []
    if comm.is_main_process():
        results = map_with_progress(_inspect, paths, "Checking images")
    inspected = dict(zip(paths, all_gather(results)[0], strict=True))
    for sample in samples:
        facts = inspected[sample.path] if sample.path else None
        if isinstance(facts, str):
            problems.refuse("Images that cannot be used", f"{sample.path}: {facts}")
        elif facts:
            sample.digest, sample.extent = facts.digest, facts.extent
            _compare_size(sample, facts, problems)


def _inspect(path: Path) -> ImageFacts | str:
    try:
        pixels, size, turned = read_preview(path)
    except Exception as error:  # Pillow's parsers raise many types on damaged files
        return str(error)
    digest = hashlib.sha1(pixels.tobytes(), usedforsecurity=False).digest()
    return ImageFacts(size, turned, digest, None if pixels.dtype == "uint8" else extent_of(pixels))


def _compare_size(sample: Sample, facts: ImageFacts, problems: Problems) -> None:
    if sample.in_fractions:
        sample.scale_to(facts.size)
    elif sample.size is None:
        sample.size = facts.size
        problems.warn("Images with no listed size, given the file's size", sample.where())
        if facts.turned:
            problems.warn("EXIF-turned images assumed to be labelled upright", sample.where())
    elif sample.size != facts.size:
        kind = "Images whose size is not the listed one (resized after labelling?)"
        if facts.turned and sample.size == facts.size[::-1]:
            kind = (
                "Images with an EXIF turn that the listed size ignores "
                "(remove the EXIF tag if they were labelled unturned; else swap width and height)"
            )
        sizes = "listed as {} x {}, but it is {} x {}".format(*sample.size, *facts.size)
        problems.refuse(kind, f"{sample.where()}: {sizes}")
