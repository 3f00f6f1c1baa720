"""A picture of the first augmented images, as the model sees them."""

from pathlib import Path

import torch
from detectron2.data.detection_utils import convert_image_to_rgb
from detectron2.engine import HookBase
from detectron2.structures import BitMasks, Instances, PolygonMasks
from PIL import Image

from ...data.batches import reseed
from ...drawing import contact_sheet, draw_detections
from ...files import save_image

IMAGES = 8


class Preview(HookBase):
    def __init__(self, path: Path) -> None:
        self.path = path

    def before_train(self) -> None:
        cfg, data, pictures = self.trainer.cfg, self.trainer.data, []
        reseed(cfg.SEED, "preview")
        for index in torch.randint(len(data.records), (IMAGES,)).tolist():
            sample = data.mapper(data.records[index])
            pixels = convert_image_to_rgb(sample["image"].permute(1, 2, 0), cfg.INPUT.FORMAT)
            image = Image.fromarray(pixels.astype("uint8"))
            truth = as_detections(sample["instances"])
            pictures.append(draw_detections(image, truth, cfg.DATASETS.CLASSES))
        save_image(contact_sheet(pictures), self.path)


def as_detections(truth: Instances) -> Instances:
    found = Instances(truth.image_size, pred_boxes=truth.gt_boxes, pred_classes=truth.gt_classes)
    if truth.has("gt_masks") and len(truth):
        masks = truth.gt_masks
        if isinstance(masks, PolygonMasks):
            masks = BitMasks.from_polygon_masks(masks, *truth.image_size)
        found.pred_masks = masks.tensor
    if truth.has("gt_keypoints"):
        found.pred_keypoints = truth.gt_keypoints.tensor
    return found
