"""Generated scenes of overlapping shapes, as a COCO dataset with masks."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as rle

from .files import write_json

#: Each outline's distance from its centre, at evenly spaced angles.
OUTLINES = {
    "disc": [1.0] * 32,
    "square": [1.1] * 4,
    "star": [1.25, 0.6] * 5,
    "triangle": [1.25] * 3,
}


def write_scenes(folder: Path, train: int, val: int, size: int, seed: int = 0) -> None:
    """Write train.json, val.json and images/. Colours say nothing about the class."""
    random = np.random.default_rng(seed)
    categories = [{"id": number, "name": name} for number, name in enumerate(OUTLINES, 1)]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in (("train", train), ("val", val)):
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for number in range(1, count + 1):
            name = f"{split}_{number:03d}.png"
            pixels, objects = draw_scene(random, size)
            Image.fromarray(pixels).save(folder / "images" / name)
            images.append({"id": number, "file_name": name, "width": size, "height": size})
            for category, mask in objects:
                ids = {"id": len(annotations) + 1, "image_id": number, "category_id": category}
                annotations.append(ids | coco_shape(mask))
        content = {"categories": categories, "images": images, "annotations": annotations}
        write_json(folder / f"{split}.json", content)


def draw_scene(random: np.random.Generator, size: int) -> tuple[np.ndarray, list[tuple[int, Any]]]:
    """Return a random image, and each object's category id and mask of visible pixels."""
    blotches = Image.fromarray(random.integers(20, 110, (5, 5, 3), dtype=np.uint8))
    pixels = np.array(blotches.resize((size, size)), dtype=float)
    placed: list[tuple[int, np.ndarray, int]] = []
    for _ in range(random.integers(3, 7)):
        category = int(random.integers(len(OUTLINES)))
        mask = draw_shape(random, list(OUTLINES.values())[category], size)
        if all((visible & ~mask).sum() >= 0.65 * area for _, visible, area in placed):
            pixels[mask] = random.permutation(
                [240, random.uniform(60, 240), random.uniform(30, 150)]
            )
            placed = [(other, visible & ~mask, area) for other, visible, area in placed]
            placed.append((category + 1, mask, mask.sum()))
    noisy = (pixels + random.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
    return noisy, [(category, visible) for category, visible, _ in placed]


def draw_shape(random: np.random.Generator, outline: list[float], size: int) -> np.ndarray:
    """Return the boolean mask of an outline at a random place, size and rotation."""
    angles = random.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, len(outline), endpoint=False)
    radii = np.array(outline) * size * random.uniform(0.11, 0.2)
    centre = size * random.uniform(0.17, 0.83, 2)
    corners = centre + radii[:, None] * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    canvas = Image.new("1", (size, size))
    ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), fill=1)
    return np.array(canvas)


def coco_shape(mask: np.ndarray) -> dict[str, Any]:
    """Return the geometry fields of a COCO annotation for a mask: box, area and RLE."""
    encoded = rle.encode(np.asfortranarray(mask, dtype=np.uint8))
    segmentation = {"size": encoded["size"], "counts": encoded["counts"].decode()}
    box, area = rle.toBbox(encoded).tolist(), int(mask.sum())
    return {"bbox": box, "area": area, "iscrowd": 0, "segmentation": segmentation}
