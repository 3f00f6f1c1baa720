"""The box head's output layers, with losses that tie a score to how well its box fits."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import FastRCNNOutputLayers
from detectron2.structures import Instances
from torch import Tensor, nn

from .box_math import BoxTransform, iou_and_giou

#: About this fraction of the sampled proposals is background.
BACKGROUND_PRIOR = 0.75


class QualityOutputLayers(FastRCNNOutputLayers):
    """The stock output layers, trained with a GIoU loss, IoU as the class target, or both."""

    def __init__(self, cfg: CfgNode, stock: FastRCNNOutputLayers) -> None:
        inputs = ShapeSpec(channels=stock.cls_score.in_features)
        transform = BoxTransform(stock.box2box_transform.weights)
        super().__init__(cfg, inputs, box2box_transform=transform)
        self.iou_target = cfg.MODEL.ROI_BOX_HEAD.IOU_TARGET
        self.giou_weight = cfg.MODEL.ROI_BOX_HEAD.GIOU_WEIGHT

    def losses(self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]) -> dict:
        scores, deltas = (each.float() for each in predictions)
        losses = super().losses((scores, deltas), proposals)
        classes = torch.cat([each.gt_classes for each in proposals])
        (positives,) = torch.where(classes < self.num_classes)
        # An image with no objects has no gt_boxes, and no positives here.
        proposal_boxes = torch.cat([each.proposal_boxes.tensor for each in proposals])[positives]
        per_image = [each.get_fields().get("gt_boxes", each.proposal_boxes) for each in proposals]
        gt_boxes = torch.cat([boxes.tensor for boxes in per_image])[positives]
        by_class = deltas.unflatten(1, (-1, 4)).expand(-1, self.num_classes, 4)
        refined = self.box2box_transform.apply_deltas(
            by_class[positives, classes[positives]], proposal_boxes
        )
        iou, giou = iou_and_giou(refined, gt_boxes)
        if self.giou_weight:
            losses["loss_giou"] = self.giou_weight / len(classes) * (1 - giou).sum()
        if self.iou_target:
            targets = torch.zeros_like(scores)
            targets[positives, classes[positives]] = iou.detach()
            targets[:, -1] = 1 - targets.sum(1)
            losses["loss_cls"] = F.cross_entropy(scores, targets)
        return losses


@torch.no_grad()
def start_at_frequencies(model: nn.Module, counts: Mapping[int, int]) -> None:
    """Set the bias of every class score, so that the model starts by guessing the frequencies.

    Args:
        counts: the number of labels of each class.
    """
    for layers in model.modules():
        if isinstance(layers, FastRCNNOutputLayers):
            smoothed = torch.tensor([counts.get(i, 0) + 1.0 for i in range(layers.num_classes)])
            objects = (1 - BACKGROUND_PRIOR) * smoothed / smoothed.sum()
            layers.cls_score.bias.copy_(F.pad(objects, (0, 1), value=BACKGROUND_PRIOR).log())
