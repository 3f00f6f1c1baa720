"""From an image's pixels to its objects, in its own pixels: for scoring and predicting alike."""

from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.modeling import GeneralizedRCNN
from detectron2.modeling.postprocessing import detector_postprocess
from detectron2.structures import Instances

from ..data.mapper import Mapper
from .masks import BoxMasks
from .tiling import on_tiles


class InferenceModel:
    """Calls a model that is in evaluation mode. Its masks are `BoxMasks`."""

    def __init__(self, model: Any, cfg: CfgNode) -> None:
        self.model, self.mapper, self.tile = model, Mapper(cfg, False), cfg.INPUT.TILE

    @torch.no_grad()
    def __call__(self, rgb: np.ndarray) -> Instances:
        return (
            on_tiles(self.predict_whole, rgb, self.tile) if self.tile else self.predict_whole(rgb)
        )

    def predict_whole(self, rgb: np.ndarray) -> Instances:
        sample = self.mapper.from_pixels(rgb, {})
        if not isinstance(self.model, GeneralizedRCNN):
            return self.model([sample])[0]["instances"].to("cpu")
        found = self.model.inference([sample], do_postprocess=False)[0].to("cpu")
        if found.has("pred_masks"):  # Under another name, so that they are not pasted.
            found.mask_probs = found.get_fields().pop("pred_masks")[:, 0]
        return with_box_masks(detector_postprocess(found, *rgb.shape[:2]))


def with_box_masks(found: Instances) -> Instances:
    if found.has("mask_probs"):
        parts = zip(
            found.pred_boxes.tensor.tolist(), found.get_fields().pop("mask_probs"), strict=True
        )
        found.pred_masks = BoxMasks([[part] for part in parts], found.image_size)
    return found


def coco_results(found: Instances, image_id: Any = None) -> list[dict[str, Any]]:
    masks = found.get_fields().get("pred_masks")
    if not isinstance(masks, BoxMasks):
        return instances_to_coco_json(found, image_id)
    others = {name: value for name, value in found.get_fields().items() if value is not masks}
    results = instances_to_coco_json(Instances(found.image_size, **others), image_id)
    return [{**entry, "segmentation": masks.rle(index)} for index, entry in enumerate(results)]
