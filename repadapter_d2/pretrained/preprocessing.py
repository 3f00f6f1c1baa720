"""The input that a ResNet expects, and the config keys that provide it."""

from dataclasses import dataclass, replace
from typing import Any

from ..config import flatten

CONFIG_KEYS = {
    "format": "INPUT.FORMAT",
    "mean": "MODEL.PIXEL_MEAN",
    "std": "MODEL.PIXEL_STD",
    "stride_in_1x1": "MODEL.RESNETS.STRIDE_IN_1X1",
}


@dataclass(frozen=True)
class Preprocessing:
    format: str
    mean: list[float]  # On a scale of 0 to 255, in the order of `format`.
    std: list[float]
    stride_in_1x1: bool
    assumed: bool = False  # Nothing in or beside the file says so.

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std) or not all(value > 0 for value in self.std):
            raise ValueError(f"mean {self.mean} and std {self.std} do not fit together")

    def mirrored(self) -> "Preprocessing":
        """The same in the opposite channel order."""
        return replace(self, format=self.format[::-1], mean=self.mean[::-1], std=self.std[::-1])


TORCHVISION = Preprocessing("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)
MSRA = Preprocessing("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)


def settings(config: dict) -> dict[str, Any]:
    """What a Detectron2 config sets, by Preprocessing's field names."""
    given = dict(flatten(config))
    return {field: given[key] for field, key in CONFIG_KEYS.items() if given.get(key) is not None}
