"""Match a config's preprocessing to the weights'."""

import math
from typing import Any

from detectron2.config import CfgNode

from ..config import assign
from ..errors import UserError
from ..logs import logger
from .origin import CONFIG_KEYS, MSRA, Preprocessing, settings
from .weights import Weights


def set_preprocessing(cfg: CfgNode, weights: Weights | None) -> None:
    """Fill the keys of CONFIG_KEYS that are None from the weights; keep those that are set."""
    source = expected = weights.preprocessing if weights else MSRA
    explicit = settings(cfg)
    order = explicit.get("format", source.format)
    if order == source.format[::-1]:
        expected = source.mirrored()
    elif order != source.format and not {"mean", "std"} <= explicit.keys():
        raise UserError(f"With INPUT.FORMAT {order}, set MODEL.PIXEL_MEAN and MODEL.PIXEL_STD too.")
    for field, key in CONFIG_KEYS.items():
        value = explicit.get(field, getattr(expected, field))
        assign(cfg, key, list(value) if isinstance(value, list | tuple) else value)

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
