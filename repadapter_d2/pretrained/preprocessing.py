"""The input that a ResNet expects, and the config keys that provide it."""

import logging
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from detectron2.config import CfgNode

from ..errors import UserError

if TYPE_CHECKING:
    from .weights import Weights

logger = logging.getLogger(__name__)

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
    values = {}
    for field, key in CONFIG_KEYS.items():
        node, leaf = _locate(config, key)
        if node.get(leaf) is not None:
            values[field] = node[leaf]
    return values


def set_preprocessing(cfg: CfgNode, weights: "Weights | None") -> None:
    """Fill the keys of CONFIG_KEYS that are None from the weights; keep those that are set."""
    source = expected = weights.preprocessing if weights else MSRA
    explicit = settings(cfg)
    order = explicit.get("format", source.format)
    if order == source.format[::-1]:
        expected = source.mirrored()
    elif order != source.format and not {"mean", "std"} <= explicit.keys():
        raise UserError(f"With INPUT.FORMAT {order}, set MODEL.PIXEL_MEAN and MODEL.PIXEL_STD too.")
    for field, key in CONFIG_KEYS.items():
        node, leaf = _locate(cfg, key)
        value = explicit.get(field, getattr(expected, field))
        node[leaf] = list(value) if isinstance(value, list | tuple) else value

    used = settings(cfg)
    logger.info(
        "Input: {format}, mean {mean}, std {std}, STRIDE_IN_1X1 {stride_in_1x1}".format(**used)
    )
    if weights is None:
        return
    if source.assumed:
        if unset := [key for field, key in CONFIG_KEYS.items() if field not in explicit]:
            logger.warning(
                f"{weights.path} does not record its preprocessing: assuming Detectron2's default "
                f"for {', '.join(unset)}. Set them if it was trained otherwise."
            )
        return
    if is_mirrored(cfg, source):
        logger.warning(
            f"INPUT.FORMAT is {order}, but the weights were trained on {source.format}: "
            "reversing the stem's input channels to match."
        )
        source = expected
    for field, key in CONFIG_KEYS.items():
        if not _same(used[field], trained := getattr(source, field)):
            logger.warning(f"{key} is {used[field]}, but the weights were trained with {trained}.")


def is_mirrored(cfg: CfgNode, source: Preprocessing) -> bool:
    """Whether the config differs from a known source in channel order alone.

    Any other difference means that the user is correcting us, so the weights stay as they are.
    """
    used, mirror = settings(cfg), source.mirrored()
    return not source.assumed and all(
        _same(used[field], getattr(mirror, field)) for field in ("format", "mean", "std")
    )


def _same(first: Any, second: Any) -> bool:
    if not isinstance(first, list | tuple):
        return first == second
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=True)
    )


def _locate(config: dict, key: str) -> tuple[dict, str]:
    *parents, leaf = key.split(".")
    for parent in parents:
        config = config.get(parent, {})
    return config, leaf
