"""Detect objects with the model.onnx beside this file. Needs onnxruntime, NumPy and Pillow.

    python infer.py [--threshold T] IMAGE...     prints a JSON list of COCO-style results

    from infer import Detector
    for found in Detector()("photo.jpg"):
        print(found["category_name"], found["score"], found["bbox"])

`bbox` is x, y, width, height in the upright photo's pixels. With masks, `mask` is a boolean array
whose top left pixel lies at `mask_corner`.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


class Detector:
    def __init__(self, folder: "str | Path" = Path(__file__).parent) -> None:
        self.about = json.loads(Path(folder, "model.json").read_bytes())
        self.session = onnxruntime.InferenceSession(str(Path(folder, "model.onnx")))

    def __call__(self, path: "str | Path", threshold: "float | None" = None) -> list[dict]:
        least = self.about.get("threshold", 0.5) if threshold is None else threshold
        pixels, results = self.read(path), []
        (height, width), side = pixels.shape[:2], self.about.get("tile", 0)
        for top, y0, y1 in tiles(height, side):
            for left, x0, x1 in tiles(width, side):
                part = pixels[top : top + side, left : left + side] if side else pixels
                part = np.pad(part, [(0, max(side - n, 0)) for n in part.shape[:2]] + [(0, 0)])
                outputs = self.session.run(
                    None, {"image": part.transpose(2, 0, 1).astype("float32")}
                )
                for box, score, label, *mask in zip(*outputs):  # noqa: B905  (for Python 3.9)
                    box = (box + np.array([left, top] * 2)).clip(0, [width, height] * 2)
                    x, y = (box[:2] + box[2:]) / 2
                    if score >= least and x0 <= x < x1 and y0 <= y < y1 and all(box[2:] > box[:2]):
                        results.append(self.result(box, float(score), int(label), mask))
        return sorted(results, key=lambda found: -found["score"])

    def read(self, path: "str | Path") -> np.ndarray:
        with Path(path).open("rb") as stream, Image.open(stream) as file:
            image: Any = ImageOps.exif_transpose(file)
        low, high = self.about.get("pixel_range", (0, 1 if image.mode == "F" else 65535))
        if image.mode.startswith(("I", "F")):
            grey = np.nan_to_num((np.asarray(image, "float32") - low) * (255 / (high - low)))
            image = Image.fromarray(grey.clip(0, 255).round().astype("uint8"))
        elif "pixel_range" in self.about and has_16_bit_colour(path):
            raise ValueError(
                f"Pillow drops half of the bits of {path}: scale {low}-{high} to 0-255."
            )
        pixels = np.asarray(image.convert("RGB"))
        return pixels[..., ::-1] if self.about["preprocessing"]["format"] == "BGR" else pixels

    def result(self, box: np.ndarray, score: float, label: int, mask: list) -> dict:
        found = {
            "category_id": label,
            "category_name": self.about["classes"][label],
            "score": score,
        }
        found["bbox"] = [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]
        if mask:
            across, down = (stretch(box[i], box[i + 2], len(mask[0])) for i in (0, 1))
            found["mask"] = down @ mask[0] @ across.T >= 0.5
            found["mask_corner"] = [int(box[0]), int(box[1])]
        return found


def has_16_bit_colour(path: "str | Path") -> bool:
    with Image.open(path) as file:
        return ";16" in str(file.tile)


def tiles(length: int, side: int) -> list[tuple[int, float, float]]:
    """Each tile's start, and the span in which an object's centre makes the object its own."""
    count = math.ceil((length - side) / (0.75 * side)) + 1 if 0 < side < length else 1
    starts = np.linspace(0, length - side, count).round()
    edges = [-math.inf, *((starts[:-1] + starts[1:] + side) / 2), math.inf]
    return [(int(start), edges[i], edges[i + 1]) for i, start in enumerate(starts)]


def stretch(low: float, high: float, cells: int) -> np.ndarray:
    """Bilinear weights from a mask's cells to the pixels of its box."""
    places = (np.arange(int(low), math.ceil(high)) + 0.5 - low) / (high - low) * cells - 0.5
    return (1 - np.abs(places[:, None] - np.arange(cells))).clip(min=0).astype("float32")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Detect objects with model.onnx.")
    parser.add_argument("images", nargs="+")
    parser.add_argument("--threshold", type=float, help="default: the model's own")
    args, detect, entries = parser.parse_args(), Detector(), []
    for name in args.images:
        for entry in detect(name, args.threshold):
            if "mask" in entry:  # Each row as text, such as "0110".
                entry["mask"] = ["".join(map(str, row)) for row in entry["mask"].astype(int)]
            entries.append({"file_name": name, **entry})
    print(json.dumps(entries))
