"""The rules that choose a model and a recipe from the data and the machine.

`plan_new_run` applies them in order, and docs/planning.md explains each.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.utils import comm

from ..config.dependent_keys import SIZE_KEYS, follow_length, largest_size
from ..config.load import load_config
from ..config.nodes import flatten, get_key, set_key
from ..config.values import UNSET_BY_DEFAULT
from ..data.mapper import Mapper
from ..data.mirroring import mirrored_classes, unmirrorable_classes
from ..data.samples import Record
from ..pretrained.weights import Weights, depth
from ..utils.logs import logger
from .rotation import looks_rotation_invariant
from .statistics import DatasetStatistics
from .time_budget import Deadline, TimeBudget

MASK_CONFIG = "custom/mask_rcnn_R_18_FPN.yaml"
CPU_CONFIG = "custom/faster_rcnn_R_18_FPN_cpu.yaml"
GPU_CONFIG = "custom/faster_rcnn_R_50_FPN_coco.yaml"
#: The keys that a trained detector's weights depend on start with these.
ARCHITECTURE_PREFIXES = (
    "MODEL.RESNETS.",
    "MODEL.FPN.",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.ROI_BOX_HEAD.",
    "MODEL.ROI_BOX_CASCADE_HEAD.",
    "MODEL.ROI_MASK_HEAD.",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.ROI_HEADS.IN_FEATURES",
)
#: Among those, the endings of the keys that matter only in training.
TRAINING_ONLY_ENDINGS = ("RESNETS.NORM", "FPN.NORM", "IOU_TARGET", "GIOU_WEIGHT")

#: The width in pixels that small objects should have, and the least that a lack of time may leave.
GOOD_OBJECT_SIZE, MIN_OBJECT_SIZE = 36, 18
#: Smaller on tiles, where each pixel costs time at every prediction.
TILED_OBJECT_SIZE = 24
MIN_IMAGE_SIZE, MAX_IMAGE_SIZE = 128, 800
#: Tiles are considered if images with a longer side than this hold this fraction of the objects.
LARGE_IMAGE_SIDE, TILED_FRACTION = 1000, 0.1
#: A large image that is longer than this many times its width is a panorama, which gets tiles.
MAX_ELONGATION = 3
#: A larger image size pays only with more steps: about this many for each pixel of the short side.
STEPS_PER_PIXEL = 5
#: From this many epochs on, a model would overfit without scale and colour jitter.
JITTER_EPOCHS = 8


class Rules:
    """Each rule sets keys of `cfg` that the user has not set, and records its reason."""

    def __init__(self, cfg: CfgNode, overridden_keys: Collection[str]) -> None:
        self.cfg, self.overridden_keys = cfg, frozenset(overridden_keys)
        #: By topic, for the plan that is logged.
        self.reasons: dict[str, str] = {}
        self.has_pretrained_heads = False

    def set_defaults(self, settings: dict[str, Any], topic: str = "", reason: str = "") -> None:
        """Set those keys that the user has not, and record `reason` under `topic`, if given."""
        for key, value in settings.items():
            if key not in self.overridden_keys:
                set_key(self.cfg, key, value)
        if topic:
            if overridden := [key for key in settings if key in self.overridden_keys]:
                reason += f" (but your {', '.join(overridden)} applies)"
            self.reasons[topic] = reason

    def copy_keys(self, other: CfgNode, prefixes: tuple[str, ...]) -> None:
        """Use another config's keys as defaults, except its task, classes and preprocessing."""
        excluded = (*UNSET_BY_DEFAULT, "MODEL.MASK_ON")
        self.set_defaults(
            {
                key: value
                for key, value in flatten(other)
                if key.startswith(prefixes) and key not in excluded
                if not key.endswith(("NUM_CLASSES", "NUM_KEYPOINTS"))
            }
        )

    def may_choose_masks(self) -> bool:
        """Return whether the user left MODEL.MASK_ON open, in a detector that can have masks."""
        is_rcnn = self.cfg.MODEL.META_ARCHITECTURE == "GeneralizedRCNN"
        return is_rcnn and "MODEL.MASK_ON" not in self.overridden_keys

    def choose_task(self, has_masks: bool) -> None:
        """Train masks if the labels have them, and otherwise boxes."""
        if not self.may_choose_masks():
            self.reasons["Task"] = f"{'masks' if has_masks else 'boxes'}, as you set"
        elif has_masks:
            self.set_defaults({"MODEL.MASK_ON": True}, "Task", "masks, as every object has one")
        else:
            self.reasons["Task"] = "boxes, as not every object has a mask"

    def choose_model(self, minutes: float | None) -> None:
        """Take a small model on a CPU and a full one on a GPU, with 2 images per device."""
        cfg = self.cfg
        if cfg.MODEL.MASK_ON:
            self.copy_keys(load_config(MASK_CONFIG), ("MODEL.ROI_HEADS.",))
        if cfg.MODEL.DEVICE == "cpu":
            prefixes = ["MODEL.RPN.", "MODEL.ROI_BOX_HEAD.", "DATALOADER.NUM_WORKERS"]
            if cfg.MODEL.WEIGHTS:  # Only pretrained layers are worth freezing.
                prefixes.append("MODEL.BACKBONE.FREEZE_AT")
            self.copy_keys(load_config(CPU_CONFIG), tuple(prefixes))
            self.reasons["Model"] = "ResNet-18 with narrow heads, which a CPU trains in time"
        else:
            self.copy_keys(load_config(GPU_CONFIG), ("MODEL.", "SOLVER."))
            follow_length(cfg, self.overridden_keys, minutes)
            self.reasons["Model"] = "ResNet-50 with full heads, for a GPU"
        # SOLVER.ACCUMULATE splits the batch to save memory, so it enlarges it only if it must.
        batch_size = max(2, cfg.SOLVER.ACCUMULATE) * comm.get_world_size()
        self.set_defaults({"SOLVER.IMS_PER_BATCH": batch_size})

    def follow_weights(self, weights: Weights, saved: CfgNode | None) -> None:
        """Take the architecture of the weights. `saved` is the config of the run that made them."""
        self.has_pretrained_heads = bool(weights.heads)
        if weights.heads and not saved:
            prefixes = (*ARCHITECTURE_PREFIXES, "SOLVER.BASE_LR", "SOLVER.BACKBONE_LR_FACTOR")
            self.copy_keys(load_config(GPU_CONFIG), prefixes)
        layers = depth(weights.backbone) or self.cfg.MODEL.RESNETS.DEPTH
        width = 64 if layers < 50 else 256
        self.set_defaults({"MODEL.RESNETS.DEPTH": layers, "MODEL.RESNETS.RES2_OUT_CHANNELS": width})
        if saved:
            self.set_defaults(
                {
                    key: value
                    for key, value in flatten(saved)
                    if key.startswith(ARCHITECTURE_PREFIXES) and key not in UNSET_BY_DEFAULT
                    if not key.endswith(TRAINING_ONLY_ENDINGS)
                }
            )
        if "MODEL.WEIGHTS" in self.overridden_keys:
            heads = " and the heads" if weights.heads else ""
            self.reasons["Model"] = f"ResNet-{layers}{heads}, as in your MODEL.WEIGHTS"

    def choose_stages(self, weights: Weights | None) -> None:
        """Use Cascade R-CNN if the pretrained heads are one or, with new heads, on a CPU."""
        model = self.cfg.MODEL
        heads, on_cpu = model.ROI_HEADS, model.DEVICE == "cpu"
        if weights and weights.heads:
            wanted = any(key.startswith("roi_heads.box_predictor.1.") for key in weights.heads)
            reason = "as in the weights"
        else:
            wanted = on_cpu and not model.KEYPOINT_ON
            reason = "which fits boxes more tightly"
        excluding_keys = {"MODEL.ROI_HEADS.NAME", "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS"}
        is_possible = (
            model.META_ARCHITECTURE == "GeneralizedRCNN"
            and not excluding_keys & self.overridden_keys
            and model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG
            and list(heads.IOU_THRESHOLDS) == [model.ROI_BOX_CASCADE_HEAD.IOUS[0]]
        )
        if not (wanted and is_possible):
            return
        cascade: dict[str, Any] = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}
        if on_cpu:
            # Each ROI goes through every stage, so take half as many, with as many positives.
            cascade["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE"] = heads.BATCH_SIZE_PER_IMAGE // 2
            cascade["MODEL.ROI_HEADS.POSITIVE_FRACTION"] = 0.5
        self.set_defaults(cascade, "Stages", f"a cascade of box heads, {reason}")

    def choose_tile(self, data: DatasetStatistics) -> None:
        """Use tiles if large images would have to shrink until their small objects are lost."""
        if "INPUT.TILE" in self.overridden_keys:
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
        input_size = 320 if self.cfg.MODEL.DEVICE == "cpu" else MAX_IMAGE_SIZE
        small, large = tiled.object_pixels(0.25), tiled.object_pixels(0.75)
        side = 32 * round(max(input_size * max(1, small / TILED_OBJECT_SIZE), 4 * large) / 32)
        self.set_defaults({"INPUT.TILE": side}, "Tiles", f"{side} px, as {cause}")

    def choose_detection_limits(self, max_objects: int) -> None:
        """Raise the numbers of proposals and detections to suit the most crowded image."""
        needed = {"TEST.DETECTIONS_PER_IMAGE": 2 * max_objects}
        for phase in ("TRAIN", "TEST"):
            needed[f"MODEL.RPN.POST_NMS_TOPK_{phase}"] = 4 * max_objects
            needed[f"MODEL.RPN.PRE_NMS_TOPK_{phase}"] = 8 * max_objects
        limits = {key: max(get_key(self.cfg, key), value) for key, value in needed.items()}
        reason = (
            f"{limits['MODEL.RPN.POST_NMS_TOPK_TEST']} proposals and "
            f"{limits['TEST.DETECTIONS_PER_IMAGE']} detections, for up to {max_objects} objects"
        )
        self.set_defaults(limits, "Limits", reason)

    def choose_flip(self) -> None:
        """Turn the flip off if it would teach a wrong class, or say which classes it swaps."""
        classes = self.cfg.DATASETS.CLASSES
        if self.cfg.INPUT.RANDOM_FLIP == "none":
            return
        metadata = MetadataCatalog.get(self.cfg.DATASETS.TRAIN[0])
        pairs = enumerate(mirrored_classes(classes))
        swaps = [f"{classes[one]!r} with {classes[other]!r}" for one, other in pairs if one < other]
        if names := unmirrorable_classes(classes):
            reason = f"none, as {names[0]!r} is no longer itself in a mirror"
            self.set_defaults({"INPUT.RANDOM_FLIP": "none"}, "Flip", reason)
        elif self.cfg.MODEL.KEYPOINT_ON and not metadata.get("keypoint_flip_map"):
            reason = "none, as the keypoints' names do not say which are left and which right"
            self.set_defaults({"INPUT.RANDOM_FLIP": "none"}, "Flip", reason)
        elif swaps:
            self.reasons["Flip"] = f"a mirrored image swaps {', '.join(swaps)}"

    def choose_rotations(self, records: list[Record]) -> None:
        """Add vertical flips and 90° rotations if every class looks the same when rotated."""
        classes = self.cfg.DATASETS.CLASSES
        if unmirrorable_classes(classes) or mirrored_classes(classes) != list(range(len(classes))):
            return
        if looks_rotation_invariant(records, Mapper(self.cfg, False).read):
            self.set_defaults(
                {"INPUT.VERTICAL_FLIP": True, "INPUT.QUARTER_TURNS": True},
                "Rotation",
                "vertical flips and 90° rotations, as every class looks the same when rotated",
            )

    def choose_size_and_anchors(self, data: DatasetStatistics, budget: TimeBudget | None) -> None:
        """Take the size that suits the small objects, or a smaller one if too few steps fit."""
        smallest, wanted = self._useful_sizes(data)
        size = wanted
        if budget:
            size = smallest
            self._set_size_and_anchors(data, size)  # The speed is measured at this size.
            while size < wanted:
                larger = size + 32
                if budget.estimate_steps(larger) < STEPS_PER_PIXEL * larger:
                    break
                size = larger
        self._set_size_and_anchors(data, size)
        if size < wanted:
            self.reasons["Size"] += f"; {wanted} px would leave too few steps"

    def _useful_sizes(self, data: DatasetStatistics) -> tuple[int, int]:
        """Return the smallest short side that is of use, and the best one."""
        cfg = self.cfg
        for key in ("INPUT.MIN_SIZE_TEST", "INPUT.MIN_SIZE_TRAIN"):
            if key in self.overridden_keys:
                size = largest_size(get_key(cfg, key)) or round(data.short_side)
                return size, size
        max_enlargement = 1 if cfg.INPUT.TILE else 1.5
        upper = max(MIN_IMAGE_SIZE, min(MAX_IMAGE_SIZE, max_enlargement * data.short_side))
        lower = MIN_IMAGE_SIZE if cfg.MODEL.DEVICE == "cpu" else min(480, upper)

        def size_for(object_size: int) -> int:
            return 32 * round(np.clip(object_size / data.small_object, lower, upper) / 32)

        good_object_size = TILED_OBJECT_SIZE if cfg.INPUT.TILE else GOOD_OBJECT_SIZE
        return size_for(MIN_OBJECT_SIZE), size_for(good_object_size)

    def _set_size_and_anchors(self, data: DatasetStatistics, size: int) -> None:
        sizes = {"INPUT.MIN_SIZE_TRAIN": (size,), "INPUT.MIN_SIZE_TEST": size}
        self.set_defaults(sizes)
        for min_key, max_key in SIZE_KEYS.items():
            short_side = largest_size(get_key(self.cfg, min_key)) or size
            self.set_defaults({max_key: 32 * math.ceil(short_side * data.elongation / 32)})

        # The limit on the long side can leave less than `size`, and the plan says what is left.
        short_side, resized = data.resized(size, self.cfg.INPUT.MAX_SIZE_TEST)
        small_object = resized.small_object * size
        reason = (
            f"{short_side:.0f} px on the short side, at which a quarter of the objects are under "
            f"{small_object:.0f} px"
        )
        self.set_defaults(sizes, "Size", reason)

        if self.has_pretrained_heads:
            self.reasons["Anchors"] = "as the weights were trained with"
            return
        smallest = float(np.clip(small_object / 2, 12, 32))
        largest = max(16 * smallest, resized.object_size(0.98) * size)
        sides = np.geomspace(smallest, largest, 5).round().astype(int)
        ratios = [0.5, 1.0, 2.0]
        if data.aspect_ratio(0.1) < 1 / 3:
            ratios.insert(0, 0.25)
        if data.aspect_ratio(0.9) > 3:
            ratios.append(4.0)
        self.set_defaults(
            {
                "MODEL.ANCHOR_GENERATOR.SIZES": sides[:, None].tolist(),
                "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": [ratios],
            },
            "Anchors",
            f"{sides[0]} to {sides[-1]} px, in {len(ratios)} aspect ratios, to span the objects",
        )

    def choose_jitter(self, images: int, budget: TimeBudget | None) -> None:
        """Add scale and colour jitter if the run will have JITTER_EPOCHS epochs or more."""
        solver = self.cfg.SOLVER
        steps_per_epoch = images / solver.IMS_PER_BATCH
        if budget:
            size = largest_size(self.cfg.INPUT.MIN_SIZE_TRAIN)
            epochs = min(budget.estimate_steps(size), budget.max_steps(images)) / steps_per_epoch
        elif solver.MAX_ITER:
            epochs = solver.MAX_ITER / steps_per_epoch
        else:
            epochs = solver.EPOCHS
        strength = 0.2 if epochs >= JITTER_EPOCHS else 0.0
        self.set_defaults(
            {"INPUT.SCALE_JITTER": strength, "INPUT.COLOR_JITTER": strength},
            "Jitter",
            f"{'scale and colour' if strength else 'none'}, for about {epochs:.1f} epochs",
        )

    def choose_steps(self, images: int, budget: TimeBudget) -> Deadline | None:
        """Set MAX_ITER and the periods from the time budget. Return the deadline to keep to."""
        period_keys = ("SOLVER.CHECKPOINT_PERIOD", "TEST.EVAL_PERIOD")
        checkpoint_period, eval_period = (
            get_key(self.cfg, key) if key in self.overridden_keys else None for key in period_keys
        )
        schedule = budget.fit_schedule(images, checkpoint_period, eval_period)
        self.set_defaults(dict.fromkeys(period_keys, schedule.period))
        self.cfg.SOLVER.MAX_ITER = schedule.steps
        self.cfg.SOLVER.LENGTHS = []
        self.reasons["Steps"] = schedule.reason
        return schedule.deadline

    def log_reasons(self) -> None:
        if self.reasons:
            lines = [f"  {topic + ':':10}{reason}" for topic, reason in self.reasons.items()]
            logger.info("\n".join(["Plan (any KEY VALUE overrides it):", *lines]))
