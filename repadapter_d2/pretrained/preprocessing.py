"""Match a config's preprocessing to the weights'."""

import math
from typing import Any

from detectron2.config import CfgNode

from ..config.defaults import PREPROCESSING_KEYS
from ..config.nodes import with_overrides
from ..utils.errors import UserError
from ..utils.logs import logger
from .origin import MSRA, Preprocessing, preprocessing_settings
from .weights import Weights


def resolve_preprocessing(cfg: CfgNode, weights: Weights | None) -> dict[str, Any]:
    """Return each of PREPROCESSING_KEYS: the config's value if it is set, else the weights'."""
    trained = weights.preprocessing if weights else MSRA
    explicit = preprocessing_settings(cfg)
    channel_order = explicit.get("format", trained.format)
    if channel_order == trained.format[::-1]:
        trained = trained.mirrored()
    elif channel_order != trained.format and not {"mean", "std"} <= explicit.keys():
        raise UserError(
            f"With INPUT.FORMAT {channel_order}, set MODEL.PIXEL_MEAN and MODEL.PIXEL_STD too."
        )
    values = {}
    for field, key in PREPROCESSING_KEYS.items():
        value = explicit.get(field, getattr(trained, field))
        values[key] = list(value) if isinstance(value, list | tuple) else value
    logger.debug(f"Preprocessing: {values}")
    if weights:
        _warn_of_differences(with_overrides(cfg, values), weights, explicit)
    return values


def _warn_of_differences(cfg: CfgNode, weights: Weights, explicit: dict[str, Any]) -> None:
    """Warn where the resolved `cfg` differs from how the weights were trained, or only assumes."""
    trained, used = weights.preprocessing, preprocessing_settings(cfg)
    if trained.assumed:
        if unset := [key for field, key in PREPROCESSING_KEYS.items() if field not in explicit]:
            logger.warning(
                f"{weights.path} does not record its preprocessing: assuming Detectron2's default "
                f"for {', '.join(unset)}. Set them if it was trained otherwise."
            )
        return
    if is_mirrored(cfg, trained):
        logger.warning(
            f"INPUT.FORMAT is {used['format']}, but the weights were trained on {trained.format}: "
            "reversing the stem's input channels to match."
        )
        trained = trained.mirrored()
    for field, key in PREPROCESSING_KEYS.items():
        if not _same(used[field], expected := getattr(trained, field)):
            logger.warning(f"{key} is {used[field]}, but the weights were trained with {expected}.")


def is_mirrored(cfg: CfgNode, source: Preprocessing) -> bool:
    """Whether the config differs from a known source in channel order alone.

    Any other difference means that the user is correcting us, so the weights stay as they are.
    """
    used, mirror = preprocessing_settings(cfg), source.mirrored()
    return not source.assumed and all(
        _same(used[field], getattr(mirror, field)) for field in ("format", "mean", "std")
    )


def _same(first: Any, second: Any) -> bool:
    if not isinstance(first, list | tuple):
        return first == second
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=True)
    )
