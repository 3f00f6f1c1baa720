"""The mask head, with faster last layers, and a Dice loss for thin objects."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.roi_heads import MaskRCNNConvUpsampleHead
from detectron2.structures import Instances
from torch import Tensor

from ..layers.moments import pixel_rows


class MaskHead(MaskRCNNConvUpsampleHead):
    """The stock head, which by cross-entropy alone learns to leave thin objects' masks empty.

    MODEL.ROI_MASK_HEAD.DICE_WEIGHT adds the Dice loss.
    """

    def __init__(self, cfg: CfgNode, stock: MaskRCNNConvUpsampleHead) -> None:
        with torch.device("meta"):  # Draws no random numbers, so a seed gives the stock weights.
            super().__init__(cfg, ShapeSpec(channels=stock[0].in_channels))
        self.load_state_dict(stock.state_dict(), assign=True)
        self.dice_weight = cfg.MODEL.ROI_MASK_HEAD.DICE_WEIGHT

    def layers(self, x: Tensor) -> Tensor:
        """Return the mask logits. Each pixel becomes four by one matrix product."""
        *convolutions, deconv, _, predictor = self
        for convolution in convolutions:
            x = convolution(x)
        rois, _, height, width = x.shape
        kernel = deconv.weight.permute(2, 3, 1, 0).flatten(0, 2)
        hidden = F.linear(pixel_rows(x), kernel, deconv.bias.repeat(4)).relu_()
        logits = F.linear(
            hidden.view(-1, deconv.out_channels), predictor.weight.flatten(1), predictor.bias
        )
        logits = logits.view(rois, height, width, 2, 2, predictor.out_channels)
        return logits.permute(0, 5, 1, 3, 2, 4).flatten(4, 5).flatten(2, 3)

    def forward(self, x: Tensor, instances: list[Instances]) -> dict | list[Instances]:
        if not (self.training and self.dice_weight):
            return super().forward(x, instances)
        logits = self.layers(x).float()
        if not len(logits):
            return {"loss_mask": logits.sum(), "loss_dice": logits.sum()}
        instances = [each for each in instances if len(each)]
        # A class-agnostic head has one output.
        outputs = torch.cat([each.gt_classes for each in instances]).clamp(max=logits.shape[1] - 1)
        logits = logits[torch.arange(len(logits), device=logits.device), outputs]
        crops = [
            each.gt_masks.crop_and_resize(each.proposal_boxes.tensor, logits.shape[-1])
            for each in instances
        ]
        targets, predicted = torch.cat(crops).to(logits), logits.sigmoid()
        dice = (2 * (predicted * targets).sum((1, 2)) + 1) / ((predicted + targets).sum((1, 2)) + 1)
        return {
            "loss_mask": F.binary_cross_entropy_with_logits(logits, targets),
            "loss_dice": self.dice_weight * (1 - dice).mean(),
        }
