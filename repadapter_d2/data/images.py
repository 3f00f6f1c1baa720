"""The one place where an image is read: for checking, training, scoring and predicting."""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
from detectron2.utils import comm
from PIL import Image, ImageOps
from tqdm import tqdm

from ..errors import UserError

# Just under the size at which Pillow, and so Detectron2's loader, refuses to open an image.
MAX_PIXELS = 175_000_000
# Raster formats only: Pillow hands some others, such as EPS, to an interpreter.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif", ".ppm", ".pgm")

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
    return image


def read_rgb(path: str | Path) -> np.ndarray:
    """An image file, turned upright, as (H, W, 3) uint8."""
    try:
        with open_image(Path(path)) as image:
            return as_rgb(image)
    except (OSError, ValueError, SyntaxError) as error:
        raise UserError(f"Cannot read the image {path}: {error}") from error


def as_rgb(image: Image.Image) -> np.ndarray:
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def map_with_progress(
    function: Callable[[Path], Result], paths: list[Path], title: str
) -> list[Result]:
    """Threads are enough: Pillow decodes without the GIL."""
    with warnings.catch_warnings(), ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)
        results = pool.map(function, paths)
        quiet = not comm.is_main_process()
        return list(tqdm(results, title, len(paths), leave=False, unit="image", disable=quiet))
