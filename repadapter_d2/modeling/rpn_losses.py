"""An RPN that learns every object from as many anchors, and scores a proposal by its fit."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from fvcore.nn import giou_loss
from torch import Tensor
from torchvision.ops import box_iou, distance_box_iou_loss

#: On each level, an object chooses among the anchors of this many places around its centre.
PLACES = 9


class QualityRPN(RPN):
    """The stock RPN's weights and inference. Only its training differs.

    By the stock IoU thresholds, a small or thin object gets one anchor where a large one gets
    dozens, and the background that is sampled at random is nearly all easy.
    """

    def __init__(self, cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> None:
        super().__init__(cfg, shapes)
        self.anchors_per_object = cfg.MODEL.RPN.ANCHORS_PER_OBJECT
        # Nearly every anchor is background, and most are never in the loss.
        torch.nn.init.constant_(self.rpn_head.objectness_logits.bias, -3.0)

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], truth: list[Instances]
    ) -> tuple[Tensor, Tensor]:
        """The anchors that learn an object, counted through the batch, and each one's box."""
        every, true = Boxes.cat(anchors).tensor, Boxes.cat([each.gt_boxes for each in truth])
        near = self.anchors_near(true.get_centers(), anchors)
        misfit = distance_box_iou_loss(*torch.broadcast_tensors(every[near], true.tensor[:, None]))
        misfit, best = misfit.topk(min(self.anchors_per_object, near.shape[1]), largest=False)
        starts = [near.new_full([len(each), 1], i * len(every)) for i, each in enumerate(truth)]
        rows = near.gather(1, best) + torch.cat(starts)
        # An anchor that several objects choose goes to the one that it fits best.
        least = misfit.new_full([len(truth) * len(every)], torch.inf)
        least.scatter_reduce_(0, rows.flatten(), misfit.flatten(), "amin")
        owner, rank = torch.where(misfit == least[rows])
        return rows[owner, rank], true.tensor[owner]

    def anchors_near(self, centres: Tensor, anchors: list[Boxes]) -> Tensor:
        """For each centre, a row of indices into all levels' anchors."""
        near, start = [], 0
        for level, shapes in zip(anchors, self.anchor_generator.num_anchors, strict=True):
            places = level[::shapes].get_centers()
            distances = torch.cdist(centres, places)
            nearest = distances.topk(min(PLACES, len(places)), largest=False).indices
            each_shape = nearest[..., None] * shapes + torch.arange(shapes, device=places.device)
            near.append(start + each_shape.flatten(1))
            start += len(level)
        return torch.cat(near, 1)

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        rows: Tensor,
        deltas: list[Tensor],
        true: Tensor,
    ) -> dict[str, Tensor]:
        every, scores = Boxes.cat(anchors).tensor, torch.cat(logits, 1).flatten().float()
        steps = torch.cat(deltas, 1).flatten(0, 1)[rows]
        boxes = self.box2box_transform.apply_deltas(steps, every[rows % len(every)])
        # Only the background that scores highest, which keeps the gradient sparse.
        hardest = min(self.batch_size_per_image * len(logits[0]), len(scores) - len(rows))
        others = scores.detach().index_fill(0, rows, -torch.inf).topk(max(hardest, 0)).indices
        scores = scores[torch.cat([rows, others])]
        targets = F.pad(box_iou(boxes.detach(), true).diagonal(), (0, len(others)))
        # The quality focal loss of Li et al. (2020).
        errors = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        sums = {
            "loss_rpn_cls": (errors * (scores.sigmoid() - targets).square()).sum(),
            "loss_rpn_loc": giou_loss(boxes, true, "sum"),
        }
        count = max(len(rows), self.anchors_per_object)
        return {name: total * self.loss_weight[name] / count for name, total in sums.items()}
