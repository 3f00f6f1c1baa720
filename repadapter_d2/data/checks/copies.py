"""Recognise an image by its content, also after it was renamed, saved again or resized.

A fingerprint finds candidates, and their pixels confirm them. That keeps apart the images of a
fixed camera, which may differ by one small object.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.utils import comm
from PIL import Image

from ...utils.comm import from_main_rank
from ..fingerprints import finite_values, pixel_digest, unpack_fingerprints
from ..images import read_pixels, read_preview
from ..samples import Sample

#: Pixels are compared for this many of the nearest fingerprints, within this many tolerances.
MAX_CANDIDATES, CANDIDATE_TOLERANCES = 5, 3
#: The most that a copy may differ by anywhere, of 255: in brightness over 2 x 2 pixels, and in
#: brightness or colour over 8 x 8. JPEG stays within these down to a quality of about 30.
MAX_FINE_DIFFERENCE, MAX_COARSE_DIFFERENCE = 16, 10
#: And in brightness over the whole image, which the fingerprint does not see.
MAX_MEAN_DIFFERENCE = 3


class ImageId(NamedTuple):
    """An image's hash and fingerprint, by which its copies are recognised."""

    digest: bytes
    fingerprint: bytes
    #: Where it was last seen, if that is known. The file may have changed since.
    path: Path | None = None
    #: The INPUT.BANDS to read it with.
    bands: tuple[int, ...] = ()


def image_ids(samples: Iterable[Sample]) -> list[ImageId]:
    return [ImageId(each.digest, each.fingerprint, each.path, each.bands) for each in samples]


def find_copies(images: Sequence[ImageId], originals: Sequence[ImageId]) -> list[int | None]:
    """Return for each image the index of the original that it is a copy of, or None.

    Where an original's file is gone or has changed, the fingerprints alone decide. Every rank must
    call this; the main one does the work.
    """
    if not (images and originals):
        return [None] * len(images)
    return from_main_rank(_find_copies(images, originals) if comm.is_main_process() else [])


def _find_copies(images: Sequence[ImageId], originals: Sequence[ImageId]) -> list[int | None]:
    first_with_digest = {each.digest: index for index, each in reversed(list(enumerate(originals)))}
    current_paths = {image.digest: image.path for image in images}
    sizes, projections = unpack_fingerprints([original.fingerprint for original in originals])
    squared_norms = (projections**2).sum(axis=1)

    @functools.lru_cache(MAX_CANDIDATES + 1)
    def read(path: Path, bands: tuple[int, ...]) -> np.ndarray:
        return read_pixels(path, bands)

    @functools.cache
    def locate(original: ImageId, bands: tuple[int, ...]) -> Path | None:
        return current_paths.get(original.digest) or _unchanged_file(original, bands)

    def find_original(image: ImageId) -> int | None:
        if image.digest in first_with_digest:
            return first_with_digest[image.digest]
        (size,), (projection,) = unpack_fingerprints([image.fingerprint])
        squares = squared_norms - 2 * projections @ projection + projection @ projection
        distances = np.sqrt(squares.clip(min=0))
        tolerances = _tolerances(size, sizes)
        near = np.flatnonzero(distances <= CANDIDATE_TOLERANCES * tolerances)
        for index in near[distances[near].argsort(kind="stable")][:MAX_CANDIDATES]:
            if path := locate(originals[index], image.bands):
                is_copy = have_same_content(read(image.path, image.bands), read(path, image.bands))
            else:
                was_overwritten = image.path == originals[index].path
                is_copy = was_overwritten or distances[index] <= tolerances[index]
            if is_copy:
                return int(index)
        return None

    return [find_original(image) for image in images]


def _tolerances(size: np.ndarray, other_sizes: np.ndarray) -> np.ndarray:
    """Return how far a copy's fingerprint may be from each original's, in grey levels (RMS)."""
    # In a small image, compression and resampling errors average over fewer pixels.
    short_sides = np.minimum(size.min(), other_sizes.min(axis=1))
    is_resized = (other_sizes != size).any(axis=1)
    return np.where(is_resized, 1 + 128 / short_sides, 0.25 + 80 / short_sides)


def _unchanged_file(image: ImageId, bands: Sequence[int]) -> Path | None:
    """Return the image's path if the file there still has its pixels."""
    if image.path is None:
        return None
    try:
        is_unchanged = pixel_digest(read_preview(image.path, bands).pixels) == image.digest
    except Exception:  # The decoders raise many types on missing and damaged files.
        return None
    return image.path if is_unchanged else None


def have_same_content(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two images differ by no more than compression and resizing explain."""
    large, small = sorted(_as_8_bit_images(first, second), key=lambda x: -x.width * x.height)
    size = (min(large.width, small.width), min(large.height, small.height))
    small = small.resize(size)
    return any(_differ_little(resized, small) for resized in _resizings(large, size))


def _as_8_bit_images(*images: np.ndarray) -> list[Image.Image]:
    """Return RGB images. Those of a high bit depth are scaled alike, to their joint range."""
    high_depth = [finite_values(pixels) for pixels in images if pixels.dtype != np.uint8]
    plain = [pixels for pixels in images if pixels.dtype == np.uint8]
    if high_depth:
        low = min(pixels.min() for pixels in high_depth)
        high = max(pixels.max() for pixels in high_depth)
        scale = 255 / (high - low or 1)
        plain += [((pixels - low) * scale).astype(np.uint8) for pixels in high_depth]
    return [Image.fromarray(pixels).convert("RGB") for pixels in plain]


def _resizings(image: Image.Image, size: tuple[int, int]) -> Iterator[Image.Image]:
    """Yield the image at `size` as programs commonly resize: with antialiasing, then without."""
    yield image.resize(size, Image.Resampling.BICUBIC)
    if size != image.size:
        yield image.resize(size, Image.Resampling.BILINEAR)
        for method in (Image.Resampling.BILINEAR, Image.Resampling.NEAREST):
            yield image.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), method)


def _differ_little(first: Image.Image, second: Image.Image) -> bool:
    """Return whether two images of one size are within all of the MAX_*_DIFFERENCE limits."""

    def difference(cell: int, mode: str) -> int:
        size = (max(first.width // cell, 1), max(first.height // cell, 1))
        one, other = (
            np.asarray(image.resize(size, Image.Resampling.BILINEAR).convert(mode), np.int16)
            for image in (first, second)
        )
        return int(np.abs(one - other).max())

    return (
        difference(max(first.size), "L") <= MAX_MEAN_DIFFERENCE
        and difference(8, "YCbCr") <= MAX_COARSE_DIFFERENCE
        and difference(2, "L") <= MAX_FINE_DIFFERENCE
    )
