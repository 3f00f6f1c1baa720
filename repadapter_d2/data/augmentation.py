"""The augmentations that this package's INPUT keys add to Detectron2's."""

from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import transforms as T


def with_our_keys(stock: list[Any], keys: CfgNode) -> list[Any]:
    """`stock` is what Detectron2 builds from the same INPUT keys."""
    ours = list(stock)
    if (scale := keys.SCALE_JITTER) and min(keys.MIN_SIZE_TRAIN):
        sizes = min(keys.MIN_SIZE_TRAIN) * (1 - scale), max(keys.MIN_SIZE_TRAIN) * (1 + scale)
        resize = RandomSize(*sizes, round(keys.MAX_SIZE_TRAIN * (1 + scale)))
        ours = [resize if isinstance(each, T.ResizeShortestEdge) else each for each in ours]
    if keys.VERTICAL_FLIP:
        ours.append(RandomUpsideDown())
    if keys.QUARTER_TURNS:
        ours.append(RandomQuarterTurns())
    if colour := keys.COLOR_JITTER:
        kinds = (T.RandomBrightness, T.RandomContrast, T.RandomSaturation)
        ours += [kind(1 - colour, 1 + colour) for kind in kinds]
    return ours


class Reshaping(T.Augmentation):
    """Changes an image's shape. A batch is padded to its largest, so its images share one draw."""

    shared: float | None = None

    def draw(self) -> float:
        return np.random.rand() if self.shared is None else self.shared


class RandomSize(Reshaping):
    def __init__(self, least: float, most: float, longest: int) -> None:
        self.least, self.most, self.longest = least, most, longest

    def get_transform(self, image: np.ndarray) -> T.Transform:
        size = max(8, round(self.least + self.draw() * (self.most - self.least)))
        return T.ResizeShortestEdge([size], self.longest, "choice").get_transform(image)


class QuarterTurns(T.Transform):
    """Counter-clockwise. Detectron2's rotation needs OpenCV, and resamples."""

    def __init__(self, turns: int, height: int, width: int) -> None:
        self.turns, self.height, self.width = turns, height, width

    def apply_image(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.rot90(image, self.turns))

    def apply_coords(self, coords: np.ndarray) -> np.ndarray:
        height, width = self.height, self.width
        for _ in range(self.turns):
            coords = np.stack([coords[:, 1], width - coords[:, 0]], axis=1)
            height, width = width, height
        return coords


class RandomQuarterTurns(Reshaping):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        return QuarterTurns((self.draw() < 0.5) + 2 * np.random.randint(2), *image.shape[:2])


class RandomUpsideDown(T.Augmentation):
    def get_transform(self, image: np.ndarray) -> T.Transform:
        # A half turn and a mirror, since Detectron2 swaps left and right keypoints only for that.
        flip = [QuarterTurns(2, *image.shape[:2]), T.HFlipTransform(image.shape[1])]
        return T.TransformList(flip if np.random.rand() < 0.5 else [T.NoOpTransform()])
