"""The one place where an image is read: for checking, training, scoring and predicting."""

import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from detectron2.utils import comm
from PIL import ExifTags, Image
from tqdm import tqdm

from ..errors import UserError
from .depth import to_8_bits

# Just under the size at which Pillow refuses to open an image.
MAX_PIXELS = 175_000_000
# Raster formats only: Pillow hands some others, such as EPS, to an interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".jpe",
    ".png",
    ".bmp",
    ".tif",
    ".tiff",
    ".webp",
    ".gif",
    ".ppm",
    ".pgm",
    ".pnm",
)
#: For each EXIF orientation, what sets the image upright.
TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
TURNS |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}

Result = TypeVar("Result")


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
    image.filename = ""  # Or Pillow would map the file, which scrambles a turned grey TIFF.
    return image


def read_rgb(path: str | Path, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """An image file as (H, W, 3) uint8. `pixel_range` is for those of over 8 bits."""
    try:
        return to_8_bits(read_pixels(Path(path)), pixel_range)
    except Exception as error:  # Pillow's parsers raise many types on damaged files.
        raise UserError(f"Cannot read the image {path}: {error}") from error


def read_pixels(path: Path) -> np.ndarray:
    """Upright and at its own depth: (H, W, 3), or (H, W) for deep grey."""
    with open_image(path) as image:
        if not has_16_bit_colour(image):
            return pixels_of(image)
        high = pixels_of(image)
    # Pillow keeps each value's high byte. Told the other byte order, it keeps the low one.
    with open_image(path) as image:
        image.tile = [tile._replace(args=other_order(tile.args)) for tile in image.tile]  # type: ignore[attr-defined]
        return high.astype(np.uint16) << 8 | pixels_of(image)


def pixels_of(image: Image.Image) -> np.ndarray:
    image.load()  # Which turns a TIFF, and then drops its tag.
    if turn := TURNS.get(orientation(image)):
        image = image.transpose(Image.Transpose[turn])
    return np.asarray(image if is_deep_grey(image) else image.convert("RGB"))


def orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def has_16_bit_colour(image: Any) -> bool:
    return any(re.search(r"\b(RGB[AX]?|[RGB]);16[BLN]", str(tile[3])) for tile in image.tile)


def other_order(arguments: Any) -> Any:
    """A decoder's arguments start with its raw mode, such as RGB;16B."""
    if isinstance(arguments, tuple):
        return other_order(arguments[0]), *arguments[1:]
    is_big = arguments[-1] == "B" or (arguments[-1] == "N" and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big else "B")


def map_with_progress(
    function: Callable[[Path], Result], paths: list[Path], title: str
) -> list[Result]:
    """Threads are enough: Pillow decodes without the GIL."""
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        results = pool.map(function, paths)
        quiet = not comm.is_main_process()
        return list(tqdm(results, title, len(paths), leave=False, unit="image", disable=quiet))
