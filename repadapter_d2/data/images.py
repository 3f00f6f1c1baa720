"""Check that each image decodes and has the size that its labels assume."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

from detectron2.utils import comm
from PIL import ExifTags, Image
from tqdm import tqdm

from .finder import Finder
from .findings import Findings
from .samples import Sample

# Just under the size at which Pillow, and so Detectron2's loader, refuses to open an image.
MAX_PIXELS = 175_000_000
# Raster formats only: Pillow hands some others, such as EPS, to an interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
QUARTER_TURNS = (5, 6, 7, 8)

Result = TypeVar("Result")


class ImageFacts(NamedTuple):
    size: tuple[int, int]  # upright, as Detectron2 reads it
    turned: bool


def pick_image(
    sample: Sample, found: list[Path], finder: Finder, findings: Findings
) -> Path | None:
    if len(found) == 1:
        return found[0]
    if found:
        names = ", ".join(path.name for path in found)
        findings.refuse("Names that fit several images", f"{sample.where()}: {names}")
    else:
        findings.refuse(f"Missing images (first looked for in {finder.folders[0]})", sample.where())
    return None


def open_image(path: Path) -> Image.Image:
    """Read the header only, so that an oversized image is refused before it takes memory."""
    if not path.is_file():
        raise ValueError("there is no such file")
    limit = f"the limit of {MAX_PIXELS // 10**6} million pixels"
    try:
        image = Image.open(path, formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise ValueError(f"it is over {limit}") from error
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"it is damaged, or none of {', '.join(FORMATS)}") from error
    if image.width * image.height > MAX_PIXELS:
        image.close()
        raise ValueError(f"{image.width} x {image.height} is over {limit}")
    return image


def map_with_progress(
    function: Callable[[Path], Result], paths: list[Path], title: str
) -> list[Result]:
    """Threads are enough: Pillow decodes without the GIL."""
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        results = pool.map(function, paths)
        quiet = not comm.is_main_process()
        return list(tqdm(results, title, len(paths), leave=False, unit="image", disable=quiet))


def check_images(samples: list[Sample], findings: Findings) -> None:
    """Fill in missing sizes. Every rank must call this; the main one does the decoding."""
    paths = list(dict.fromkeys(sample.path for sample in samples if sample.path))
    results = []
    if comm.is_main_process():
        results = map_with_progress(_inspect, paths, "Checking images")
    inspected = dict(zip(paths, comm.all_gather(results)[0], strict=True))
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
