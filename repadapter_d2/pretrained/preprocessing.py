"""Match a config's preprocessing to that of the weights."""

import math
from dataclasses import asdict
from typing import Any

from detectron2.config import CfgNode

from ..config.defaults import PREPROCESSING_KEYS
from ..config.nodes import with_overrides
from ..utils.errors import UserError
from ..utils.logs import logger
from .origin import MSRA, TORCHVISION, Preprocessing, preprocessing_settings
from .weights import Weights


def resolve_preprocessing(cfg: CfgNode, weights: Weights | None) -> dict[str, Any]:
    """Return each of PREPROCESSING_KEYS: the config's value if it is set, else the weights'."""
    explicit = preprocessing_settings(cfg)
    if weights and not weights.preprocessing:
        _require_all_keys(cfg, weights, explicit)
    source = weights.preprocessing if weights and weights.preprocessing else MSRA
    channel_order = explicit.get("format", source.format)
    if channel_order == source.format[::-1]:
        source = source.with_reversed_channels()
    elif channel_order != source.format and not {"mean", "std"} <= explicit.keys():
        raise UserError(
            f"With INPUT.FORMAT {channel_order}, set MODEL.PIXEL_MEAN and MODEL.PIXEL_STD too."
        )
    values = {}
    for field, key in PREPROCESSING_KEYS.items():
        value = explicit.get(field, getattr(source, field))
        values[key] = list(value) if isinstance(value, list | tuple) else value
    logger.debug(f"Preprocessing: {values}")
    if weights and weights.preprocessing:
        _warn_of_differences(with_overrides(cfg, values), weights.preprocessing)
    return values


def _require_all_keys(cfg: CfgNode, weights: Weights, explicit: dict[str, Any]) -> None:
    """Refuse weights of unknown preprocessing unless the user has given all of it."""
    unset = [field for field in PREPROCESSING_KEYS if field not in explicit]
    if cfg.MODEL.RESNETS.DEPTH < 50 and "stride_in_1x1" in unset:
        unset.remove("stride_in_1x1")  # Its blocks have no 1x1 convolution.
    if not unset:
        return

    def as_typed(convention: Preprocessing) -> str:
        values = asdict(convention)
        words = [(PREPROCESSING_KEYS[f], str(values[f]).replace(" ", "")) for f in unset]
        return " ".join(f'{key} "{v}"' if "[" in v else f"{key} {v}" for key, v in words)

    raise UserError(
        f"{weights.path} does not show which preprocessing it was trained with. Set these keys "
        "as they were in its training or, for a Detectron2 detector, put its config.yaml beside "
        f"it.\n  Detectron2's defaults: {as_typed(MSRA)}\n  torchvision's: {as_typed(TORCHVISION)}"
    )


def _warn_of_differences(cfg: CfgNode, trained: Preprocessing) -> None:
    """Warn of each key that the user has set to other than the weights were trained with."""
    used = preprocessing_settings(cfg)
    if only_reverses_channels(cfg, trained):
        logger.warning(
            f"INPUT.FORMAT is {used['format']}, but the weights were trained on {trained.format}: "
            "reversing the stem's input channels to match."
        )
        trained = trained.with_reversed_channels()
    for field, key in PREPROCESSING_KEYS.items():
        if not _is_close(used[field], expected := getattr(trained, field)):
            logger.warning(f"{key} is {used[field]}, but the weights were trained with {expected}.")


def only_reverses_channels(cfg: CfgNode, trained: Preprocessing) -> bool:
    """Return whether the config differs from the weights' preprocessing in channel order alone.

    Any other difference means that the user is correcting us, so the weights stay as they are.
    """
    used, reverse = preprocessing_settings(cfg), trained.with_reversed_channels()
    return all(
        _is_close(used[field], getattr(reverse, field)) for field in ("format", "mean", "std")
    )


def _is_close(first: Any, second: Any) -> bool:
    if not isinstance(first, list | tuple):
        return first == second
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=1e-4) for a, b in zip(first, second, strict=True)
    )
