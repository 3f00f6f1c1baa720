"""Resize an image to the size that the model was trained for."""

import numpy as np
from PIL import Image


def resize_for_model(rgb: np.ndarray, short_side: int, longest_side: int) -> np.ndarray:
    """Resize as Detectron2's `ResizeShortestEdge` does, but never to a side of 0 pixels.

    A `short_side` of 0 leaves the image as it is.
    """
    if not short_side:
        return rgb
    height, width = rgb.shape[:2]
    scale = short_side / min(height, width)
    size: tuple[float, float]
    size = (scale * width, short_side) if height < width else (short_side, scale * height)
    if max(size) > longest_side:
        scale = longest_side / max(size)
        size = (size[0] * scale, size[1] * scale)
    new_width, new_height = (max(int(side + 0.5), 1) for side in size)
    resized = Image.fromarray(rgb).resize((new_width, new_height), Image.Resampling.BILINEAR)
    return np.asarray(resized)
