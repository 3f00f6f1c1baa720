"""With no config file, a few rules choose the recipe from the data and the machine.

docs/planning.md states each rule.
"""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from ..config import assign, flatten
from ..data.fingerprint import Fingerprint
from ..data.mapper import Mapper
from ..data.orientation import have_no_top
from ..data.own import has_outlines
from ..data.samples import Record
from ..logs import logger
from ..pretrained import Weights
from ..pretrained.weights import depth
from .request import UNDECIDED, load_config

FOR_MASKS = "custom/mask_rcnn_R_18_FPN.yaml"
FOR_A_CPU = "custom/faster_rcnn_R_18_FPN_cpu.yaml"
FOR_A_GPU = "custom/faster_rcnn_R_50_FPN_coco.yaml"
#: What a trained detector's weights depend on.
SHAPE = (
    "MODEL.RESNETS.",
    "MODEL.FPN.",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.ROI_BOX_HEAD.",
    "MODEL.ROI_BOX_CASCADE_HEAD.",
    "MODEL.ROI_MASK_HEAD.",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.ROI_HEADS.IN_FEATURES",
)
#: The side in pixels that the smaller objects should have, and the least that time may leave them.
GOOD_OBJECT, LEAST_OBJECT = 36, 18
#: Less for tiles, where each pixel costs time at every prediction.
TILED_OBJECT = 24
SMALLEST, LARGEST = 128, 800
MOST_EPOCHS, FEWEST_STEPS = 80, 1000
#: From this many passes on, a model would learn its images by heart.
JITTER_EPOCHS = 8


def needs_tiles(data: Fingerprint) -> bool:
    return data.short_side > 1.25 * LARGEST and data.size(0.25) * LARGEST < LEAST_OBJECT


class Recipe:
    """Each rule sets only keys that the user has not, and notes its reason."""

    def __init__(self, cfg: CfgNode, given: Collection[str]) -> None:
        self.cfg, self.given = cfg, given
        self.reasons: dict[str, str] = {}
        self.keeps_anchors = False

    def suggest(self, settings: dict[str, Any], topic: str = "", reason: str = "") -> None:
        for key, value in settings.items():
            if key not in self.given:
                assign(self.cfg, key, value)
        if topic:
            yours = [key for key in settings if key in self.given]
            self.reasons[topic] = reason + (f" (but your {', '.join(yours)} applies)" * bool(yours))

    def adopt(self, other: CfgNode, starts: tuple[str, ...]) -> None:
        apart = (*UNDECIDED, "MODEL.MASK_ON")
        self.suggest({k: v for k, v in flatten(other) if k.startswith(starts) and k not in apart})

    def choose_task_and_model(self) -> None:
        masks = has_outlines(self.cfg.DATASETS)
        why = "masks, as every object has one" if masks else "boxes, as not every object has a mask"
        self.suggest({"MODEL.MASK_ON": masks}, "Task", why)
        if self.cfg.MODEL.MASK_ON:
            self.adopt(load_config(FOR_MASKS), ("MODEL.ROI_HEADS.",))
        if self.cfg.MODEL.DEVICE == "cpu":
            starts = ("MODEL.RPN.", "MODEL.ROI_BOX_HEAD.", "DATALOADER.NUM_WORKERS")
            # Only pretrained layers are worth keeping as they are.
            frozen = ("MODEL.BACKBONE.FREEZE_AT",) if self.cfg.MODEL.WEIGHTS else ()
            self.adopt(load_config(FOR_A_CPU), (*starts, *frozen))
            self.reasons["Model"] = "ResNet-18 with narrow heads, which a CPU trains in time"
        else:
            self.adopt(load_config(FOR_A_GPU), ("MODEL.", "SOLVER."))
            self.reasons["Model"] = "ResNet-50 with full heads, for a GPU"
        self.suggest(
            {"SOLVER.IMS_PER_BATCH": 2 * comm.get_world_size() * self.cfg.SOLVER.ACCUMULATE}
        )

    def follow(self, weights: Weights, saved: CfgNode | None) -> None:
        """Take the shape of the weights, or of the run of this package that they come from."""
        self.keeps_anchors = bool(weights.heads)
        if weights.heads and not saved:
            self.adopt(load_config(FOR_A_GPU), (*SHAPE, "SOLVER.BASE_LR", "SOLVER.BACKBONE_"))
        layers = depth(weights.trunk) or self.cfg.MODEL.RESNETS.DEPTH
        width = 64 if layers < 50 else 256
        self.suggest({"MODEL.RESNETS.DEPTH": layers, "MODEL.RESNETS.RES2_OUT_CHANNELS": width})
        if saved:
            shape = {k: v for k, v in flatten(saved) if k.startswith(SHAPE) and k not in UNDECIDED}
            training_only = ("RESNETS.NORM", "FPN.NORM", "IOU_TARGET", "GIOU_WEIGHT")
            self.suggest({k: v for k, v in shape.items() if not k.endswith(training_only)})
        if "MODEL.WEIGHTS" in self.given:
            heads = " and the heads" * bool(weights.heads)
            self.reasons["Model"] = f"ResNet-{layers}{heads}, as in your MODEL.WEIGHTS"

    def choose_stages(self, weights: Weights | None) -> None:
        model = self.cfg.MODEL
        heads, on_cpu = model.ROI_HEADS, model.DEVICE == "cpu"
        if weights and weights.heads:
            wanted = any(key.startswith("roi_heads.box_predictor.1.") for key in weights.heads)
            why = "as in the weights"
        else:
            wanted = on_cpu and not model.KEYPOINT_ON
            why = "which fits boxes more tightly"
        # The user's keys may rule one out.
        possible = (
            model.META_ARCHITECTURE == "GeneralizedRCNN"
            and not {"MODEL.ROI_HEADS.NAME", "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS"} & {*self.given}
            and model.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG
            and list(heads.IOU_THRESHOLDS) == [model.ROI_BOX_CASCADE_HEAD.IOUS[0]]
        )
        if wanted and possible:
            cascade: dict[str, Any] = {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}
            if on_cpu:  # Each sample goes through every stage.
                cascade["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE"] = heads.BATCH_SIZE_PER_IMAGE // 2
                cascade["MODEL.ROI_HEADS.POSITIVE_FRACTION"] = (
                    0.5  # As many masks as with one stage.
                )
            self.suggest(cascade, "Stages", f"a cascade of box heads, {why}")

    def choose_tile(self, data: Fingerprint) -> None:
        if "INPUT.TILE" in self.given or not needs_tiles(data):
            return
        # A tile is shrunk until its smaller objects have TILED_OBJECT pixels, but not enlarged.
        size = 320 if self.cfg.MODEL.DEVICE == "cpu" else LARGEST
        small, large = (data.size(share) * data.short_side for share in (0.25, 0.75))
        shrunk = data.size(0.25) * LARGEST
        side = 32 * round(max(size * max(1, small / TILED_OBJECT), 4 * large) / 32)
        why = f"{side} px, as a quarter of the objects would be under {shrunk:.0f} px"
        self.suggest({"INPUT.TILE": side}, "Tiles", f"{why} in a whole image at {LARGEST} px")

    def sizes(self, data: Fingerprint) -> tuple[int, int]:
        """The least short side that is of use, and the one wanted."""
        if {"INPUT.MIN_SIZE_TRAIN", "INPUT.MIN_SIZE_TEST"} & {*self.given}:
            keys = self.cfg.INPUT
            size = (
                keys.MIN_SIZE_TEST
                if "INPUT.MIN_SIZE_TEST" in self.given
                else max(keys.MIN_SIZE_TRAIN)
            )
            return (size or round(data.short_side),) * 2
        tiled = self.cfg.INPUT.TILE
        most = max(SMALLEST, min(LARGEST, (1 if tiled else 1.5) * data.short_side))
        floor = SMALLEST if self.cfg.MODEL.DEVICE == "cpu" else min(480, most)
        least, good = (
            np.clip(n / data.size(0.25), floor, most)
            for n in (LEAST_OBJECT, TILED_OBJECT if tiled else GOOD_OBJECT)
        )
        return 32 * round(least / 32), 32 * round(good / 32)

    def choose_size(self, data: Fingerprint, size: int, why: str = "") -> None:
        longest = 32 * math.ceil(size * min(data.elongation, 3) / 32)
        sizes = {"INPUT.MIN_SIZE_TRAIN": (size,), "INPUT.MIN_SIZE_TEST": size}
        sizes |= {"INPUT.MAX_SIZE_TRAIN": longest, "INPUT.MAX_SIZE_TEST": longest}
        small = f"a quarter of the objects are under {data.size(0.25) * size:.0f} px"
        self.suggest(sizes, "Size", f"{size} px on the short side, at which {small}{why}")
        if self.keeps_anchors:
            self.reasons["Anchors"] = "as the weights were trained with"
            return
        low = float(np.clip(data.size(0.25) * size / 2, 12, 32))
        sides = np.geomspace(low, max(16 * low, data.size(0.98) * size), 5).round().astype(int)
        flat, tall = (data.quantile(data.aspects, share) for share in (0.1, 0.9))
        ratios = [0.25] * bool(flat < 1 / 3) + [0.5, 1.0, 2.0] + [4.0] * bool(tall > 3)
        anchors = {"SIZES": sides[:, None].tolist(), "ASPECT_RATIOS": [ratios]}
        why = f"{sides[0]} to {sides[-1]} px, in {len(ratios)} shapes, to span the objects"
        self.suggest({f"MODEL.ANCHOR_GENERATOR.{k}": v for k, v in anchors.items()}, "Anchors", why)

    def choose_caps(self, most: int) -> None:
        now = dict(flatten(self.cfg))
        caps = {"TEST.DETECTIONS_PER_IMAGE": 2 * most}
        caps |= {f"MODEL.RPN.POST_NMS_TOPK_{phase}": 4 * most for phase in ("TRAIN", "TEST")}
        caps |= {f"MODEL.RPN.PRE_NMS_TOPK_{phase}": 8 * most for phase in ("TRAIN", "TEST")}
        caps = {key: max(now[key], value) for key, value in caps.items()}
        detections, _, proposals, *_ = caps.values()
        why = f"{proposals} proposals and {detections} detections, for up to {most} objects"
        self.suggest(caps, "Caps", why)

    def choose_turns(self, records: list[Record]) -> None:
        if have_no_top(records, Mapper(self.cfg, False).read):
            turns = {"INPUT.VERTICAL_FLIP": True, "INPUT.QUARTER_TURNS": True}
            self.suggest(turns, "Turns", "all flips and quarter turns, as no class has a top")

    def choose_jitter(self, epochs: float) -> None:
        strength = 0.2 if epochs >= JITTER_EPOCHS else 0.0
        why = "scale and colour" if strength else "none"
        jitter = {"INPUT.SCALE_JITTER": strength, "INPUT.COLOR_JITTER": strength}
        self.suggest(jitter, "Jitter", f"{why}, for about {epochs:.1f} passes over the images")

    def explain(self) -> None:
        lines = [f"  {topic + ':':9}{reason}" for topic, reason in self.reasons.items()]
        logger.info("\n".join(["Plan (any KEY VALUE overrides it):", *lines]))
