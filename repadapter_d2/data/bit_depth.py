"""Bring images of over 8 bits a channel to the 0 to 255 that the model takes."""

import functools
from collections.abc import Sequence

import numpy as np

from ..utils.logs import logger

Extent = tuple[float, float]


def to_8_bits(pixels: np.ndarray, pixel_range: Sequence[float] = ()) -> np.ndarray:
    """(H, W, 3) uint8 from (H, W) or (H, W, 3). Without a range, it takes the type's full one."""
    if pixels.dtype != np.uint8:
        low, high = pixel_range or full_range(pixels)
        scaled = (pixels.astype(np.float32) - low) * np.float32(255 / (high - low))
        pixels = np.nan_to_num(scaled, copy=False).clip(0, 255).round().astype(np.uint8)
    return pixels if pixels.ndim == 3 else np.repeat(pixels[..., None], 3, axis=2)


def full_range(pixels: np.ndarray) -> Extent:
    high = 65535 if pixels.dtype.kind != "f" else 1 if extent_of(pixels)[1] <= 1 else 255
    _warn_once(high)
    return 0, high


@functools.cache
def _warn_once(high: int) -> None:
    logger.warning(
        f"An image has over 8 bits, but the model has no INPUT.PIXEL_RANGE. Taking 0 to {high}."
    )


def extent_of(pixels: np.ndarray) -> Extent:
    """Less the outermost values, which may be dead or hot pixels."""
    step = max(1, int(np.sqrt(pixels.shape[0] * pixels.shape[1] / 1e6)))
    values = pixels[::step, ::step].astype(float)
    values = values[np.abs(values) < 1e30]  # Not NaN, infinity or a mark for "no data".
    low, high = np.quantile(values, [0.0001, 0.9999]) if values.size else (0, 0)
    return float(low), float(high)


def choose_range(extents: list[Extent]) -> Extent:
    """A sensor's whole range if the images use half of it, and otherwise the part they use."""
    lows, highs = np.array(extents).T
    low, high = float(np.quantile(lows, 0.02)), float(np.quantile(highs, 0.98))
    top = next((2.0**bits - 1 for bits in (1, 8, 10, 12, 14, 16) if high < 2**bits - 1 + 1e-6), 0)
    if low >= 0 and top and high - low >= top / 2:
        return 0.0, top
    return low, high if high > low else low + 1
