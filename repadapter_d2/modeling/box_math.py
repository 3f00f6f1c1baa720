"""Decode boxes and measure their overlap, with x and y in one tensor.

Detectron2 and fvcore take each coordinate apart. On a step's few boxes it is the number of
operators that sets the time, forward and backward, and these have a third as many.
"""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torch import Tensor


class BoxTransform(Box2BoxTransform):
    """Detectron2's transform from a box to another, with a shorter `apply_deltas`."""

    def apply_deltas(self, deltas: Tensor, boxes: Tensor) -> Tensor:
        x_weight, y_weight, width_weight, height_weight = self.weights
        if (x_weight, width_weight) != (y_weight, height_weight):
            return super().apply_deltas(deltas, boxes)
        by_class = deltas.float().reshape(-1, int(deltas.shape[1]) // 4, 4)
        shifts, log_scales = by_class.split([2, 2], dim=2)
        top_left, bottom_right = boxes.float()[:, None].split([2, 2], dim=2)
        sides = bottom_right - top_left
        centres = top_left + sides * (shifts / x_weight + 0.5)
        half_sides = sides / 2 * (log_scales / width_weight).clamp(max=self.scale_clamp).exp()
        return torch.cat([centres - half_sides, centres + half_sides], dim=2).flatten(1)


def iou_and_giou(boxes: Tensor, others: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalised IoU of each box with the other box of its row."""
    larger, smaller = torch.maximum(boxes, others), torch.minimum(boxes, others)
    # Their intersection, the box around both, and each of the two.
    top_left = torch.stack([larger, smaller, boxes, others])[..., :2]
    bottom_right = torch.stack([smaller, larger, boxes, others])[..., 2:]
    widths, heights = (bottom_right - top_left).clamp(min=0).unbind(2)
    intersection, enclosing, area, other_area = widths * heights
    union = area + other_area - intersection
    iou = intersection / (union + 1e-7)
    return iou, iou - (enclosing - union) / (enclosing + 1e-7)
