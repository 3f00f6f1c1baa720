"""Adjust the keys that would undo one that the user sets, and refuse conflicting settings."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from detectron2.config import CfgNode

from ..utils.errors import UserError
from .nodes import get_key, set_key
from .validate import is_number, leaf_values

#: Each short side, and the limit on the long side that could shrink an image below it.
SIZE_KEYS = {
    "INPUT.MIN_SIZE_TRAIN": "INPUT.MAX_SIZE_TRAIN",
    "INPUT.MIN_SIZE_TEST": "INPUT.MAX_SIZE_TEST",
}


def refuse_conflicts(source: str, settings: Mapping[str, Any], minutes: float | None) -> None:
    """Refuse settings from one file or command that cannot all apply."""
    lengths = []
    if minutes:
        lengths.append(f"--minutes {minutes:g}")
    if "SOLVER.EPOCHS" in settings:
        lengths.append(f"SOLVER.EPOCHS (--epochs) {settings['SOLVER.EPOCHS']:g}")
    if settings.get("SOLVER.MAX_ITER"):
        lengths.append(f"SOLVER.MAX_ITER {settings['SOLVER.MAX_ITER']}")
    if len(lengths) > 1:
        raise UserError(
            f"{source} sets the length of training twice: {' and '.join(lengths)}. Give only one."
        )
    for min_key, max_key in SIZE_KEYS.items():
        if max_key in settings and largest_size(settings.get(min_key)) > settings[max_key]:
            raise UserError(
                f"{source} sets {min_key} {settings[min_key]}, the short side, above {max_key} "
                f"{settings[max_key]}, the limit on the long side. Raise or leave out {max_key}."
            )


def follow_min_sizes(cfg: CfgNode, before: CfgNode, keys: Collection[str]) -> None:
    """Raise each MAX_SIZE in proportion, where `keys` raised its MIN_SIZE and left it unset."""
    for min_key, max_key in SIZE_KEYS.items():
        if min_key not in keys or max_key in keys:
            continue
        old_size = largest_size(get_key(before, min_key))
        new_size = largest_size(get_key(cfg, min_key))
        old_limit = get_key(before, max_key)
        if old_size == 0:  # Images were not resized, so there is no proportion to keep.
            set_key(cfg, max_key, max(old_limit, 2 * new_size))
        elif new_size > old_size:
            set_key(cfg, max_key, math.ceil(max(old_limit, old_size) * new_size / old_size))


def follow_length(cfg: CfgNode, keys: Collection[str], minutes: float | None) -> None:
    """Clear the step counts that would override the epochs or minutes that the user asks for."""
    if "SOLVER.EPOCHS" in keys and "SOLVER.MIN_ITER" not in keys:
        cfg.SOLVER.MIN_ITER = 0
    if (minutes or "SOLVER.EPOCHS" in keys) and "SOLVER.MAX_ITER" not in keys:
        cfg.SOLVER.MAX_ITER = 0


def largest_size(value: Any) -> int:
    """Return the largest size in a MIN_SIZE value. Invalid ones are left to `check_ranges`."""
    sizes = [size for size in leaf_values(value) if is_number(size) and math.isfinite(size)]
    return math.ceil(max(sizes, default=0))
