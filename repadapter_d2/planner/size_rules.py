"""The rules that choose what the model sees: tiles, the image size and the anchors."""

import math
from typing import Any

import numpy as np
from detectron2.config import CfgNode

from ..config.dependent_keys import SIZE_KEYS, largest_size
from ..config.nodes import get_key
from .facts import Facts
from .recipe import NO_CHOICE, Choice

#: The width in pixels that small objects are enlarged to, and the least that a lack of time leaves.
GOOD_OBJECT_SIZE, MIN_OBJECT_SIZE = 36, 18
#: On a CPU, more pixels stop paying once small objects are this wide in an image of this size.
LARGE_OBJECT_SIZE, AMPLE_IMAGE_SIZE = 96, 384
#: Smaller on tiles, where each pixel costs time at every prediction.
TILED_OBJECT_SIZE = 24
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 128, 800
#: Tiles are considered if images with a longer side than this hold this fraction of the objects.
LARGE_IMAGE_SIDE, TILED_FRACTION = 1000, 0.1
#: A large image that is longer than this many times its width is a panorama, which gets tiles.
MAX_ELONGATION = 3
MAX_ENLARGEMENT = 1.5
IMAGE_PIXELS_PER_MASK_BIN = 6
#: The least that a lack of time leaves to heads without the finest level, p2, and to a GPU.
MIN_COARSE_IMAGE_SIZE, MIN_GPU_IMAGE_SIZE = 192, 480


def choose_tile(facts: Facts, cfg: CfgNode) -> Choice:
    """Use tiles if large images would have to shrink until their small objects are lost."""
    if facts.user_sets("INPUT.TILE") or facts.earlier:
        return NO_CHOICE
    data = facts.data.statistics(0)
    # Each object is judged in its own image, as a set may mix small and large ones.
    short_sides, long_sides = data.image_sides.T
    is_panorama = (long_sides > LARGE_IMAGE_SIDE) & (long_sides > MAX_ELONGATION * short_sides)
    is_in_large_image = short_sides > LARGE_IMAGE_SIDE
    if data.weights[is_panorama].sum() >= TILED_FRACTION * data.weights.sum():
        tiled = data.select(is_panorama | is_in_large_image)
        cause = f"images are over {MAX_ELONGATION} times as long as they are wide"
    elif data.weights[is_in_large_image].sum() >= TILED_FRACTION * data.weights.sum():
        tiled = data.select(is_in_large_image)
        size_in_whole_image = tiled.small_object * MAX_IMAGE_SIZE
        if size_in_whole_image >= MIN_OBJECT_SIZE:
            return NO_CHOICE
        cause = (
            f"a quarter of the objects in the large images would be under "
            f"{size_in_whole_image:.0f} px in a whole image at {MAX_IMAGE_SIZE} px"
        )
    else:
        return NO_CHOICE
    # A tile is shrunk until its small objects have TILED_OBJECT_SIZE, but never enlarged.
    input_size = 320 if facts.on_cpu else MAX_IMAGE_SIZE
    small, large = tiled.object_pixels(0.25), tiled.object_pixels(0.75)
    side = 32 * round(max(input_size * max(1, small / TILED_OBJECT_SIZE), 4 * large) / 32)
    return Choice({"INPUT.TILE": side}, "Tiles", f"{side} px, as {cause}")


def lacks_finest_level(cfg: CfgNode) -> bool:
    return "res2" not in cfg.MODEL.FPN.IN_FEATURES


def useful_sizes(facts: Facts, cfg: CfgNode) -> tuple[int, int]:
    """Return the smallest short side that is of use, and the largest."""
    data = facts.data.statistics(cfg.INPUT.TILE)
    for key in ("INPUT.MIN_SIZE_TEST", "INPUT.MIN_SIZE_TRAIN"):
        if key in facts.user.overridden_keys:
            size = largest_size(get_key(cfg, key)) or round(data.short_side)
            return size, size
    is_coarse = lacks_finest_level(cfg)
    enlargement = 1 if is_coarse or cfg.INPUT.TILE else MAX_ENLARGEMENT
    upper = np.clip(enlargement * data.short_side, MIN_IMAGE_SIZE, MAX_IMAGE_SIZE)
    lower = MIN_COARSE_IMAGE_SIZE if is_coarse else MIN_IMAGE_SIZE
    if cfg.MODEL.MASK_ON:  # An enlarged mask head costs the same at any size, and needs the detail.
        lower = max(lower, IMAGE_PIXELS_PER_MASK_BIN * cfg.MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION)
    lower = min(lower if facts.on_cpu else MIN_GPU_IMAGE_SIZE, upper)

    largest = TILED_OBJECT_SIZE / data.small_object
    if not cfg.INPUT.TILE:
        ample = max(LARGE_OBJECT_SIZE / data.small_object, AMPLE_IMAGE_SIZE)
        own = min(data.short_side, ample) if facts.on_cpu else data.short_side
        largest = max(own, GOOD_OBJECT_SIZE / data.small_object)
    sizes = np.clip([MIN_OBJECT_SIZE / data.small_object, largest], lower, upper)
    return 32 * round(sizes[0] / 32), 32 * round(sizes[1] / 32)


def size_choice(facts: Facts, cfg: CfgNode, size: int) -> Choice:
    """Return the keys for this short side, with a limit on the long side that few images reach."""
    data = facts.data.statistics(cfg.INPUT.TILE)
    settings: dict[str, Any] = {"INPUT.MIN_SIZE_TRAIN": (size,), "INPUT.MIN_SIZE_TEST": size}
    for min_key, max_key in SIZE_KEYS.items():
        is_typed = min_key in facts.user.overridden_keys
        typed = largest_size(get_key(cfg, min_key)) if is_typed else 0
        settings[max_key] = 32 * math.ceil((typed or size) * data.elongation / 32)

    # The limit on the long side can leave less than `size`, and the plan says what is left.
    is_typed = facts.user_sets("INPUT.MAX_SIZE_TEST")
    limit = cfg.INPUT.MAX_SIZE_TEST if is_typed else settings["INPUT.MAX_SIZE_TEST"]
    resized_side, resized = data.resized(size, limit)
    reason = (
        f"{resized_side:.0f} px on the short side, at which a quarter of the objects are under "
        f"{resized.small_object * size:.0f} px"
    )
    return Choice(settings, "Size", reason)


def choose_anchors(facts: Facts, cfg: CfgNode) -> Choice:
    """Give each level an anchor size, so that together they span the objects at the image size."""
    if facts.has_pretrained_heads:
        return Choice({}, "Anchors", "as the weights were trained with")
    data, model = facts.data.statistics(cfg.INPUT.TILE), cfg.MODEL
    size = cfg.INPUT.MIN_SIZE_TEST or round(data.short_side)
    _, data = data.resized(size, cfg.INPUT.MAX_SIZE_TEST)
    head = model.RETINANET if model.META_ARCHITECTURE == "RetinaNet" else model.RPN
    levels, small_object = len(head.IN_FEATURES), data.small_object * size
    if lacks_finest_level(cfg):
        # Two anchor sizes that are far apart would leave most objects between them.
        quantile = 0.9 if levels > 2 else 0.75
        smallest, large_object = np.clip(small_object, 16, 48), data.object_size(quantile) * size
    else:
        smallest, large_object = np.clip(small_object / 2, 12, 32), data.object_size(0.98) * size
    largest = max(2 ** (levels - 1) * smallest, large_object)
    sides = np.geomspace(smallest, largest, levels).round().astype(int)
    ratios = [0.5, 1.0, 2.0]
    if data.aspect_ratio(0.1) < 1 / 3:
        ratios.insert(0, 0.25)
    if data.aspect_ratio(0.9) > 3:
        ratios.append(4.0)
    return Choice(
        {
            "MODEL.ANCHOR_GENERATOR.SIZES": sides[:, None].tolist(),
            "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
        },
        "Anchors",
        f"{sides[0]} to {sides[-1]} px, in {len(ratios)} aspect ratios, to span the objects",
    )
