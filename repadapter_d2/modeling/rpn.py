"""The RPN as it is trained: proposals for a whole batch, and losses on the best anchors."""

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec, batched_nms
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torchvision.ops import distance_box_iou_loss

from .box_math import BoxTransform, iou_and_giou

#: On each level, an object chooses among the anchors of this many locations around its centre.
NEAREST_LOCATIONS = 9


class BatchedRPN(RPN):
    """The stock RPN. In training it decodes only the best anchors, for all images at once."""

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        deltas: list[Tensor],
        image_sizes: list[tuple[int, int]],
    ) -> list[Instances]:
        if not self.training:
            return super().predict_proposals(anchors, logits, deltas, image_sizes)
        boxes, scores, levels = self.best_of_each_level(anchors, logits, deltas)
        if not (boxes.sum() + scores.float().sum()).isfinite():
            raise FloatingPointError("The RPN predicts infinity or NaN.")
        limits = torch.tensor(image_sizes).to(boxes.device, non_blocking=True).flip(1).repeat(1, 2)
        boxes = boxes.clamp(min=0).minimum(limits[:, None])
        is_large = (boxes[..., 2:] - boxes[..., :2] > self.min_box_size).all(2)
        image, candidate = is_large.nonzero().T
        columns = boxes[image, candidate], scores[image, candidate], levels[candidate]
        counts, proposals = is_large.sum(1).tolist(), []
        per_image = zip(image_sizes, *(each.split(counts) for each in columns), strict=True)
        for size, boxes, scores, levels in per_image:
            kept = batched_nms(boxes, scores, levels, self.nms_thresh)[: self.post_nms_topk[True]]
            proposals.append(
                Instances(size, proposal_boxes=Boxes(boxes[kept]), objectness_logits=scores[kept])
            )
        return proposals

    def best_of_each_level(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes of (N, K, 4), their scores of (N, K), and their levels of (K,)."""
        best = [each.topk(min(self.pre_nms_topk[True], each.shape[1])) for each in logits]
        indices = [each.indices for each in best]
        best_anchors = torch.cat([a.tensor[i] for a, i in zip(anchors, indices, strict=True)], 1)
        best_deltas = torch.cat(
            [d.take_along_dim(i[..., None], 1) for d, i in zip(deltas, indices, strict=True)], 1
        )
        boxes = self.box2box_transform.apply_deltas(
            best_deltas.flatten(0, 1), best_anchors.flatten(0, 1)
        )
        levels = torch.cat([torch.full_like(i[0], level) for level, i in enumerate(indices)])
        return boxes.view_as(best_anchors), torch.cat([each.values for each in best], 1), levels


class QualityRPN(BatchedRPN):
    """An RPN that trains on each object's best anchors and the hardest negatives, to score IoU.

    By the stock IoU thresholds, a small or thin object gets one anchor where a large one gets
    dozens, and the background that is sampled at random is nearly all easy.
    """

    def __init__(self, cfg: CfgNode, shapes: dict[str, ShapeSpec]) -> None:
        super().__init__(cfg, shapes)
        self.box2box_transform = BoxTransform(cfg.MODEL.RPN.BBOX_REG_WEIGHTS)
        self.anchors_per_object = cfg.MODEL.RPN.ANCHORS_PER_OBJECT
        # Nearly every anchor is background, and most are never in the loss.
        torch.nn.init.constant_(self.rpn_head.objectness_logits.bias, -3.0)

    @torch.no_grad()
    def label_and_sample_anchors(
        self, anchors: list[Boxes], gt_instances: list[Instances]
    ) -> tuple[Tensor, Tensor]:
        """Return the positive anchors' indices over the whole batch, and each one's target box."""
        all_anchors = Boxes.cat(anchors).tensor
        gt_boxes = Boxes.cat([each.gt_boxes for each in gt_instances])
        near = self.anchors_near(gt_boxes.get_centers(), anchors)
        cost = distance_box_iou_loss(
            *torch.broadcast_tensors(all_anchors[near], gt_boxes.tensor[:, None])
        )
        cost, best = cost.topk(min(self.anchors_per_object, near.shape[1]), largest=False)
        starts = [
            near.new_full([len(each), 1], i * len(all_anchors))
            for i, each in enumerate(gt_instances)
        ]
        positives = near.gather(1, best) + torch.cat(starts)
        # An anchor that several objects choose goes to the one that it fits best.
        lowest_cost = cost.new_full([len(gt_instances) * len(all_anchors)], torch.inf)
        lowest_cost.scatter_reduce_(0, positives.flatten(), cost.flatten(), "amin")
        owner, rank = torch.where(cost == lowest_cost[positives])
        return positives[owner, rank], gt_boxes.tensor[owner]

    def anchors_near(self, centres: Tensor, anchors: list[Boxes]) -> Tensor:
        """Return for each centre the indices of the anchors near it, on all levels."""
        near, start = [], 0
        for level, shapes in zip(anchors, self.anchor_generator.num_anchors, strict=True):
            locations = level[::shapes].get_centers()
            distances = torch.cdist(centres, locations)
            nearest = distances.topk(min(NEAREST_LOCATIONS, len(locations)), largest=False).indices
            each_shape = nearest[..., None] * shapes + torch.arange(shapes, device=locations.device)
            near.append(start + each_shape.flatten(1))
            start += len(level)
        return torch.cat(near, 1)

    def losses(
        self,
        anchors: list[Boxes],
        logits: list[Tensor],
        positives: Tensor,
        deltas: list[Tensor],
        gt_boxes: Tensor,
    ) -> dict[str, Tensor]:
        """Return the objectness and box losses.

        The stock `forward` calls this with what `label_and_sample_anchors` returned: here
        `positives` and `gt_boxes`, with one row for each positive anchor.
        """
        all_anchors, scores = Boxes.cat(anchors).tensor, torch.cat(logits, 1).flatten().float()
        positive_deltas = torch.cat(deltas, 1).flatten(0, 1)[positives]
        boxes = self.box2box_transform.apply_deltas(
            positive_deltas, all_anchors[positives % len(all_anchors)]
        )
        # Only the background that scores highest, which keeps the gradient sparse.
        hardest = min(self.batch_size_per_image * len(logits[0]), len(scores) - len(positives))
        negatives = (
            scores.detach().index_fill(0, positives, -torch.inf).topk(max(hardest, 0)).indices
        )
        scores = scores[torch.cat([positives, negatives])]
        iou, giou = iou_and_giou(boxes, gt_boxes)
        targets = F.pad(iou.detach(), (0, len(negatives)))
        # The quality focal loss of Li et al. (2020).
        errors = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
        sums = {
            "loss_rpn_cls": (errors * (scores.sigmoid() - targets).square()).sum(),
            "loss_rpn_loc": (1 - giou).sum(),
        }
        count = max(len(positives), self.anchors_per_object)
        return {name: total * self.loss_weight[name] / count for name, total in sums.items()}
