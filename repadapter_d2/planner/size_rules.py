"""The rules that choose what the model sees: tiles, the image size and the anchors."""

import math

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config.dependent_keys import SIZE_KEYS, largest_size
from ..config.nodes import get_key
from .rules import Rules
from .statistics import DatasetStatistics
from .time_budget import TimeBudget

#: The width in pixels that small objects should have, and the least that a lack of time may leave.
GOOD_OBJECT_SIZE, MIN_OBJECT_SIZE = 36, 18
#: Smaller on tiles, where each pixel costs time at every prediction.
TILED_OBJECT_SIZE = 24
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 128, 800
#: Tiles are considered if images with a longer side than this hold this fraction of the objects.
LARGE_IMAGE_SIDE, TILED_FRACTION = 1000, 0.1
#: A large image that is longer than this many times its width is a panorama, which gets tiles.
MAX_ELONGATION = 3
#: Heads without the finest level, p2, want larger objects, and never the smallest images.
COARSE_OBJECT_SIZE, MIN_COARSE_IMAGE_SIZE = 48, 192
#: A larger image size helps only with more training: this many images for each pixel of its side.
IMAGES_PER_PIXEL = 10


def choose_tile(rules: Rules, data: DatasetStatistics) -> None:
    """Use tiles if large images would have to shrink until their small objects are lost."""
    if "INPUT.TILE" in rules.overridden_keys:
        return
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
            return
        cause = (
            f"a quarter of the objects in the large images would be under "
            f"{size_in_whole_image:.0f} px in a whole image at {MAX_IMAGE_SIZE} px"
        )
    else:
        return
    # A tile is shrunk until its small objects have TILED_OBJECT_SIZE, but never enlarged.
    input_size = 320 if rules.cfg.MODEL.DEVICE == "cpu" else MAX_IMAGE_SIZE
    small, large = tiled.object_pixels(0.25), tiled.object_pixels(0.75)
    side = 32 * round(max(input_size * max(1, small / TILED_OBJECT_SIZE), 4 * large) / 32)
    rules.set_defaults({"INPUT.TILE": side}, "Tiles", f"{side} px, as {cause}")


def choose_size_and_anchors(
    rules: Rules, data: DatasetStatistics, budget: TimeBudget | None
) -> None:
    """Take the size that suits the small objects, or a smaller one if too few steps fit."""
    smallest, wanted = useful_sizes(rules, data)
    size = wanted
    if budget:
        images_per_device = rules.cfg.SOLVER.IMS_PER_BATCH / comm.get_world_size()
        size = smallest
        set_size_and_anchors(rules, data, size)  # The speed is measured at this size.
        while size < wanted:
            larger = size + 32
            steps = budget.estimate_steps(larger, with_flips=False)
            if steps * images_per_device < IMAGES_PER_PIXEL * larger:
                break
            size = larger
    set_size_and_anchors(rules, data, size)
    if size < wanted:
        rules.reasons["Size"] += f"; {wanted} px would leave too few steps"


def lacks_finest_level(cfg: CfgNode) -> bool:
    return "res2" not in cfg.MODEL.FPN.IN_FEATURES


def useful_sizes(rules: Rules, data: DatasetStatistics) -> tuple[int, int]:
    """Return the smallest short side that is of use, and the best one."""
    cfg = rules.cfg
    for key in ("INPUT.MIN_SIZE_TEST", "INPUT.MIN_SIZE_TRAIN"):
        if key in rules.overridden_keys:
            size = largest_size(get_key(cfg, key)) or round(data.short_side)
            return size, size
    if cfg.INPUT.TILE:
        good_object_size, max_enlargement = TILED_OBJECT_SIZE, 1.0
    elif lacks_finest_level(cfg):
        good_object_size, max_enlargement = COARSE_OBJECT_SIZE, 1.0
    else:
        good_object_size, max_enlargement = GOOD_OBJECT_SIZE, 1.5
    upper = max(MIN_IMAGE_SIZE, min(MAX_IMAGE_SIZE, max_enlargement * data.short_side))
    if cfg.MODEL.DEVICE != "cpu":
        lower = min(480, upper)
    elif lacks_finest_level(cfg):
        lower = min(MIN_COARSE_IMAGE_SIZE, upper)
    else:
        lower = MIN_IMAGE_SIZE

    def size_for(object_size: int) -> int:
        return 32 * round(np.clip(object_size / data.small_object, lower, upper) / 32)

    return size_for(MIN_OBJECT_SIZE), size_for(good_object_size)


def set_size_and_anchors(rules: Rules, data: DatasetStatistics, size: int) -> None:
    sizes = {"INPUT.MIN_SIZE_TRAIN": (size,), "INPUT.MIN_SIZE_TEST": size}
    rules.set_defaults(sizes)
    for min_key, max_key in SIZE_KEYS.items():
        short_side = largest_size(get_key(rules.cfg, min_key)) or size
        rules.set_defaults({max_key: 32 * math.ceil(short_side * data.elongation / 32)})

    # The limit on the long side can leave less than `size`, and the plan says what is left.
    resized_side, resized = data.resized(size, rules.cfg.INPUT.MAX_SIZE_TEST)
    small_object = resized.small_object * size
    reason = (
        f"{resized_side:.0f} px on the short side, at which a quarter of the objects are under "
        f"{small_object:.0f} px"
    )
    rules.set_defaults(sizes, "Size", reason)

    set_anchors(rules, resized, size)


def set_anchors(rules: Rules, data: DatasetStatistics, size: int) -> None:
    """Give each level an anchor size, so that together they span the objects at this image size."""
    if rules.has_pretrained_heads:
        rules.reasons["Anchors"] = "as the weights were trained with"
        return
    model = rules.cfg.MODEL
    head = model.RETINANET if model.META_ARCHITECTURE == "RetinaNet" else model.RPN
    levels, small_object = len(head.IN_FEATURES), data.small_object * size
    if lacks_finest_level(rules.cfg):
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
    rules.set_defaults(
        {
            "MODEL.ANCHOR_GENERATOR.SIZES": sides[:, None].tolist(),
            "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
        },
        "Anchors",
        f"{sides[0]} to {sides[-1]} px, in {len(ratios)} aspect ratios, to span the objects",
    )
