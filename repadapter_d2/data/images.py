"""The one place where an image is read: for checking, training, scoring and predicting."""

import re
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps
from tqdm.contrib.concurrent import thread_map

from ..utils.errors import UserError
from ..utils.progress import ProgressBar
from .bit_depth import to_8_bits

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
#: The EXIF orientations that swap width and height.
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)

Picture = str | Path | np.ndarray | Image.Image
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


def picture_to_rgb(picture: Picture, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """Return a file, a PIL image or an array, such as a video frame, as (H, W, 3) uint8."""
    if isinstance(picture, str | Path):
        return read_rgb(picture, pixel_range)
    if isinstance(picture, Image.Image):
        return to_8_bits(pixels_of(picture), pixel_range)
    pixels = np.asarray(picture)
    # An array of floats could be in any range, so only a model that has a range takes it.
    has_known_range = pixels.dtype.kind == "u" or bool(pixel_range)
    has_image_shape = pixels.size > 0 and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not (has_known_range and has_image_shape):
        raise UserError(
            f"An array must be (H, W, 3) RGB or (H, W), uint8 or uint16, not {pixels.shape} "
            f"{pixels.dtype}."
        )
    return to_8_bits(pixels, pixel_range)


class Preview(NamedTuple):
    #: Upright. A JPEG's are at an eighth of its size.
    pixels: np.ndarray
    #: The full width and height, upright.
    size: tuple[int, int]
    #: Whether its EXIF orientation swaps width and height.
    is_sideways: bool


def read_preview(path: Path) -> Preview:
    """Decode a whole file as quickly as its format allows, which shows whether it is cut off."""
    with open_image(path) as image:
        width, height = image.size
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS
        if image.draft(None, (1, 1)):
            size = (height, width) if is_sideways else (width, height)
            return Preview(pixels_of(image), size, is_sideways)
    pixels = read_pixels(path)
    return Preview(pixels, (pixels.shape[1], pixels.shape[0]), is_sideways)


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
    """Return an open image's upright pixels: RGB, or one channel for high bit depth grey."""
    upright = ImageOps.exif_transpose(image)
    return np.asarray(upright if is_high_bit_depth_grey(upright) else upright.convert("RGB"))


def is_high_bit_depth_grey(image: Image.Image) -> bool:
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
    """Apply `function` to each image file in threads, since Pillow decodes without the GIL."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        return thread_map(function, paths, desc=title, unit="image", tqdm_class=ProgressBar)
