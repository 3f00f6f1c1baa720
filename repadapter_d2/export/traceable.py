"""The detector as a function of tensors, for the formats that are traced."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes, ImageList
from torch import Tensor, nn

from ..runs.merging import model_metadata
from ..runs.verify_merge import build_verified_stock_model
from ..standalone.detections import SUPPRESSED_SCORE_FACTOR
from ..utils.errors import UserError
from .traced_heads import box_stages, classify, propose, segment

OUTPUTS = ["boxes", "scores", "classes", "masks"]
#: NMS across classes is exact unless more boxes than this each overlap the next better one.
NMS_ROUNDS = 12


class TensorDetector(nn.Module):
    """Wraps a stock detector, to take one (3, H, W) image and return the tensors in OUTPUTS."""

    threshold: Tensor
    max_proposals: Tensor
    min_foreground: Tensor

    def __init__(self, model: Any, threshold: float, cross_class_nms: float) -> None:
        super().__init__()
        self.model, self.cross_class_nms = model, cross_class_nms
        # Tensors, so that they can be changed in the finished graph.
        limit = model.proposal_generator.post_nms_topk[False]
        self.register_buffer("max_proposals", torch.tensor(limit))
        self.register_buffer("min_foreground", torch.tensor(-1.0))
        self.register_buffer("threshold", torch.tensor(float(threshold)))

    @property
    def most_boxes_from_nms(self) -> int:
        """The most boxes that are used of either NMS, of the proposals or of the detections."""
        detections = box_stages(self.model.roi_heads)[-1][1].test_topk_per_image
        return max(int(self.max_proposals), detections) if detections >= 0 else 2**31 - 1

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        images = self.preprocess(image)
        features = self.model.backbone(images.tensor)
        heads, size = self.model.roi_heads, images.image_sizes[0]
        proposals = propose(self.model.proposal_generator, features, size)
        rank = torch.arange(proposals.shape[0], device=image.device)
        levels = [features[name] for name in heads.box_in_features]
        boxes, mean_scores = classify(
            heads, levels, proposals[rank < self.max_proposals], size, self.min_foreground
        )
        _, predictor = box_stages(heads)[-1]
        # OpenVINO makes up a detection where NMS gets no box. So the best box always goes on, and
        # is dropped at the very end if it is below the threshold.
        found, _ = fast_rcnn_inference_single_image(
            boxes,
            mean_scores,
            size,
            torch.minimum(self.threshold, 0.99 * mean_scores[:, :-1].max()),
            predictor.test_nms_thresh,
            predictor.test_topk_per_image,
        )
        found.margins = found.scores - self.threshold
        if self.cross_class_nms:
            found.scores = suppress_across_classes(
                found.pred_boxes.tensor, found.scores, found.pred_classes, self.cross_class_nms
            )
            found = found[found.scores.argsort(descending=True)]
        outputs = [found.pred_boxes.tensor, found.scores, found.pred_classes]
        if heads.mask_on:
            outputs.append(segment(heads, levels, found.pred_boxes.tensor, found.pred_classes))
        return tuple(output[found.margins > 0] for output in outputs)

    def preprocess(self, image: Tensor) -> ImageList:
        """Normalise and pad as the model does, without ONNX's Pad, which OpenVINO gets wrong."""
        x = (image - self.model.pixel_mean) / self.model.pixel_std
        multiple = self.model.backbone.size_divisibility
        for axis in (1, 2):
            shape = list(x.shape)
            length, shape[axis] = shape[axis], multiple
            padded_length = torch.div(length + multiple - 1, multiple, rounding_mode="trunc")
            x = torch.cat([x, x.new_zeros(shape)], axis).narrow(axis, 0, padded_length * multiple)
        return ImageList(x[None], [torch.stack(list(image.shape[1:]))])  # type: ignore[arg-type]


def suppress_across_classes(boxes: Tensor, scores: Tensor, classes: Tensor, iou: float) -> Tensor:
    """Return the scores that `nms_across_classes` gives to detections that come best first."""
    top_left = torch.maximum(boxes[:, None, :2], boxes[None, :, :2])
    bottom_right = torch.minimum(boxes[:, None, 2:], boxes[None, :, 2:])
    sides = (bottom_right - top_left).clamp(min=0)
    intersection, areas = sides[:, :, 0] * sides[:, :, 1], Boxes(boxes).area()
    overlaps = intersection > iou * (areas[:, None] + areas[None] - intersection)
    rank = torch.arange(scores.shape[0], device=scores.device)
    threatens = (overlaps & (classes[:, None] != classes[None]) & (rank[:, None] < rank)).float()
    is_kept = torch.ones_like(scores)
    for _ in range(NMS_ROUNDS):  # Each settles at least one more box of any chain.
        is_kept = ((threatens * is_kept[:, None]).sum(0) < 0.5).float()
    return torch.where(is_kept > 0.5, scores, SUPPRESSED_SCORE_FACTOR * scores)


@contextlib.contextmanager
def quiet_tracer() -> Iterator[None]:
    """Silence the tracer's warnings about other image sizes, which `check_detections` tries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", "Exporting aten::index")  # It is about negative indices.
        yield


def tensor_detector(model: Any, cfg: CfgNode) -> TensorDetector:
    """Merge and verify the model, and wrap it for tracing. Refuse one that cannot be traced."""
    kind = cfg.MODEL.META_ARCHITECTURE
    if cfg.MODEL.KEYPOINT_ON:
        kind = "keypoints"
    elif kind == "GeneralizedRCNN":
        kind = cfg.MODEL.ROI_HEADS.NAME
    if kind not in ("StandardROIHeads", "CascadeROIHeads"):
        raise UserError(
            "TorchScript and ONNX export take Faster, Mask and Cascade R-CNN on an FPN, not "
            f"{kind}. Deploy merged/ in Detectron2."
        )
    if cfg.INPUT.FORMAT not in ("RGB", "BGR"):
        raise UserError(
            f"TorchScript and ONNX export take RGB and BGR models, not {cfg.INPUT.FORMAT}. "
            "Deploy merged/ in Detectron2."
        )
    stock, _ = build_verified_stock_model(model, cfg)
    return TensorDetector(stock, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST, nms_in_graph(cfg)).eval()


def nms_in_graph(cfg: CfgNode) -> float:
    """Return the IoU of the graph's NMS across classes. On tiles it must wait for their joining."""
    return 0.0 if cfg.INPUT.TILE else cfg.TEST.CROSS_CLASS_NMS


def model_description(cfg: CfgNode) -> dict[str, Any]:
    """Return the content of model.json."""
    outputs = OUTPUTS if cfg.MODEL.MASK_ON else OUTPUTS[:3]
    sizes = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    metadata = model_metadata(cfg)
    if nms_in_graph(cfg):  # The key says what is left to the caller.
        del metadata["cross_class_nms"]
    return {**metadata, "resize": sizes, "outputs": outputs}
