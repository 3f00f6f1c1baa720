"""The steps of a stock detector's heads for one image, in a form that traces to a fast graph.

The heads' own `forward` counts boxes with `len`, which a trace would keep as a constant. It also
sorts and decodes every anchor, and scatters the pooled features back into the boxes' order.
"""

from typing import Any

import torch
from detectron2.layers import batched_nms
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..modeling.box_math import BoxTransform


def propose(rpn: Any, features: dict[str, Tensor], size: Tensor) -> Tensor:
    """Return the RPN's proposals in an image of this height and width, best first."""
    levels = [features[name] for name in rpn.in_features]
    outputs = zip(rpn.anchor_generator(levels), *rpn.rpn_head(levels), strict=True)
    best_of_each_level = []
    for level, (anchors, logits, deltas) in enumerate(outputs):
        logits = logits.permute(0, 2, 3, 1).reshape(-1)
        deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)
        count = torch._shape_as_tensor(logits)[0].clamp(max=rpn.pre_nms_topk[False])
        scores, best = logits.topk(count)
        best_of_each_level.append((anchors.tensor[best], deltas[best], scores, best * 0 + level))
    anchors, deltas, scores, level_of = map(torch.cat, zip(*best_of_each_level, strict=True))
    boxes = clipped(decoded(rpn, deltas, anchors), size)
    large = Boxes(boxes).nonempty(rpn.min_box_size).nonzero()[:, 0]
    kept = batched_nms(boxes[large], scores[large], level_of[large], rpn.nms_thresh)
    return boxes[large[kept]]


def decoded(layers: Any, deltas: Tensor, boxes: Tensor) -> Tensor:
    return BoxTransform(layers.box2box_transform.weights).apply_deltas(deltas, boxes)


def clipped(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(boxes.clamp(min=0), size[[1, 0, 1, 0]].to(boxes))


def classify(
    heads: Any, levels: list[Tensor], boxes: Tensor, size: Tensor, min_foreground: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the refined boxes and their class probabilities, in some order.

    Args:
        min_foreground: a cascade drops a box if its first stage gives all classes together less.
    """
    stages = box_stages(heads)
    scores: list[Tensor] = []
    for stage, (head, predictor) in enumerate(stages):
        if stage == 1:
            foreground = scores[0][:, :-1].sum(1)
            is_kept = foreground >= torch.minimum(min_foreground, foreground.max())
            boxes, scores = boxes[is_kept], [scores[0][is_kept]]
        if stage > 0:
            boxes = clipped(boxes, size)
        pooled, order = pool_by_level(heads.box_pooler, levels, boxes)
        logits, deltas = predictor(head(pooled))
        boxes = decoded(predictor, deltas, boxes[order])
        scores = [*(each[order] for each in scores), logits.softmax(dim=1)]
    return boxes, torch.stack(scores).mean(0)


def box_stages(heads: Any) -> list[tuple[Any, Any]]:
    """Return the box head and the output layers of each stage. Only a cascade has several."""
    if isinstance(heads.box_head, nn.ModuleList):
        return list(zip(heads.box_head, heads.box_predictor, strict=True))
    return [(heads.box_head, heads.box_predictor)]


def segment(heads: Any, levels: list[Tensor], boxes: Tensor, classes: Tensor) -> Tensor:
    """Return each box's mask probabilities."""
    pooled, order = pool_by_level(heads.mask_pooler, levels, boxes)
    logits = heads.mask_head.layers(pooled)
    is_class_agnostic = heads.mask_head.predictor.out_channels == 1
    channel = torch.zeros_like(classes) if is_class_agnostic else classes
    return logits[order.argsort(), channel].sigmoid()


def pool_by_level(pooler: Any, levels: list[Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes' features, one level's after another's, and the box of each row."""
    rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
    assigned = assign_boxes_to_levels([Boxes(boxes)], *rule)
    rois = torch.cat([torch.zeros_like(boxes[:, :1]), boxes], dim=1)
    rows = [(assigned == level).nonzero()[:, 0] for level in range(len(levels))]
    pooled = [
        align(level, rois[own])
        for align, level, own in zip(pooler.level_poolers, levels, rows, strict=True)
    ]
    return torch.cat(pooled), torch.cat(rows)
