"""The values that would train without an error, and are wrong all the same."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from detectron2.config import CfgNode

from ..config import default_config, flatten
from ..errors import UserError

#: For each number in a key, the first pattern that the key ends with.
RANGES = {
    "SEED": ("below 2**32", lambda x: x < 2**32),
    "PIXEL_RANGE|LABELS|ANGLES|CONV_DIMS|PIXEL_MEAN|BOUNDARY_THRESH|IGNORE_VALUE": (
        "finite",
        lambda x: True,
    ),
    "DETECTIONS_PER_IMAGE": ("above 0, or -1 for all", lambda x: x > 0 or x == -1),
    "TILE": ("from 32 to 16384, or 0", lambda x: not x or 32 <= x <= 2**14),
    "FREEZE_AT": ("from 0 to 5", lambda x: 0 <= x <= 5),
    "NUM_WORKERS": ("from 0 to 256", lambda x: 0 <= x <= 256),
    "IMS_PER_BATCH": ("from 1 to 4096", lambda x: 1 <= x <= 4096),
    "MIN_SIZE_(TRAIN|TEST)": (
        "from 8 to 16384, or 0 to keep it",
        lambda x: not x or 8 <= x <= 2**14,
    ),
    "REPEAT_THRESHOLD": ("0 or more", lambda x: x >= 0),
    "MAX_SIZE_(TRAIN|TEST)": ("8 or more", lambda x: x >= 8),
    "SCORE_THRESH_TEST|THRESHOLD|MOMENTUM|OFFSET|JITTER": (
        "0 or more and below 1",
        lambda x: 0 <= x < 1,
    ),
    "FRACTION|SOLVER.GAMMA|NMS_THRESH(_TEST)?": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "THRESHOLDS|IOUS|WARMUP_FACTOR": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "BASE_LR|STD|SIZES|RATIOS|CROP.SIZE|_DIM|CHANNELS|GROUPS?|RESOLUTION|PER_IMAGE|TOPK_(TRAIN|TEST)"
    "|REG_WEIGHTS|CLIP_VALUE|NORM_TYPE|BACKBONE_LR_FACTOR|ACCUMULATE": (
        "above 0",
        lambda x: x > 0,
    ),
    "": ("0 or more", lambda x: x >= 0),
}


def check_ranges(cfg: CfgNode) -> None:
    defaults = dict(flatten(default_config()))
    for key, value in flatten(cfg):
        if key not in defaults or value is None or value == defaults[key]:
            continue
        allowed, holds = next(rule for end, rule in RANGES.items() if re.search(f"({end})$", key))
        numeric = any(is_number(item) for item in items(defaults[key]))
        for item in items(value):
            finite = is_number(item) and (abs(item) < 2**63 or key.endswith("NORM_TYPE"))
            if (numeric or is_number(item)) and not (finite and holds(item)):
                raise UserError(f"{key} is {value!r}; it takes numbers that are {allowed}.")
    ends = cfg.INPUT.PIXEL_RANGE
    if ends and not (len(ends) == 2 and all(map(is_number, ends)) and ends[0] < ends[1]):
        raise UserError(f"INPUT.PIXEL_RANGE is {ends!r}; it takes a low and a high value.")
    if cfg.SOLVER.LENGTHS and not is_history(cfg.SOLVER.LENGTHS):
        raise UserError(f"SOLVER.LENGTHS is {cfg.SOLVER.LENGTHS!r}, which no run wrote. Remove it.")
    classes = cfg.DATASETS.CLASSES
    if not all(isinstance(name, str) and name.strip() for name in classes):
        raise UserError(f"DATASETS.CLASSES is {classes!r}; give each name as text, in quotes.")
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        raise UserError(f"DATASETS.CLASSES lists {twice[0]!r} twice.")


def is_history(lengths: Any) -> bool:
    """Pairs of a start and a length, each of which starts before the one before it has ended."""
    if not all(isinstance(p, list | tuple) and [*map(type, p)] == [int, int] for p in lengths):
        return False
    return lengths[0][0] == 0 and all(a[0] < b[0] < a[1] for a, b in pairwise(lengths))


def is_number(value: Any) -> bool:
    return type(value) in (int, float)


def items(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for inner in value:
            yield from items(inner)
    else:
        yield value
