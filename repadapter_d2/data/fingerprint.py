"""What the planning rules know of a training set."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from detectron2.structures import BoxMode

from .samples import Record, learned_objects


@dataclass(frozen=True)
class Fingerprint:
    images: int
    #: The median short side in pixels, and how many times longer a long side gets.
    short_side: float
    elongation: float
    #: For each object: the root of its box's area over its image's short side, the same in pixels,
    #: its height over its width, and a weight that gives every class the same say, as AP does.
    sizes: np.ndarray
    pixels: np.ndarray
    aspects: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, records: list[Record]) -> "Fingerprint":
        sides = np.sort([(record["width"], record["height"]) for record in records], axis=1)
        objects = [(i, x) for i, record in enumerate(records) for x in learned_objects(record)]
        owners = objects[:: len(objects) // 50_000 + 1]  # An even spread is enough.
        boxes = [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYWH_ABS) for _, x in owners]
        width, height = np.array(boxes)[:, 2:].clip(min=1).T
        counts = Counter(x["category_id"] for _, x in owners)
        return cls(
            images=len(records),
            short_side=float(np.median(sides[:, 0])),
            elongation=float(np.quantile(sides[:, 1] / sides[:, 0], 0.95)),
            sizes=np.sqrt(width * height) / sides[[index for index, _ in owners], 0],
            pixels=np.sqrt(width * height),
            aspects=height / width,
            # A class of a few objects is too small a sample to have a full say.
            weights=np.array([1 / max(counts[x["category_id"]], 10) for _, x in owners]),
        )

    def on_tiles(self, records: list[Record], side: int) -> "Fingerprint":
        """As the model sees it through square crops."""
        crops = sum(max(1, x["width"] * x["height"] // side**2) for x in records)
        return Fingerprint(
            crops, side, 1.0, self.pixels / side, self.pixels, self.aspects, self.weights
        )

    def size(self, share: float) -> float:
        """The size that this share of the objects falls below."""
        return self.quantile(self.sizes, share)

    def quantile(self, values: np.ndarray, share: float) -> float:
        order = values.argsort()
        return float(
            np.interp(share, self.weights[order].cumsum() / self.weights.sum(), values[order])
        )


def most_objects(records: list[Record], tile: int = 0) -> int:
    """In one image, or in one cell of a grid of tiles."""
    cells = Counter(
        (index, *(value // tile if tile else 0 for value in x["bbox"][:2]))
        for index, record in enumerate(records)
        for x in learned_objects(record)
    )
    return max(cells.values(), default=0)
