"""The detector as a function of tensors, for the formats that are traced."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from detectron2.structures import Boxes
from torch import Tensor, nn

from ..runs.merging import model_metadata
from ..runs.verify_merge import build_verified_stock_model
from ..utils.errors import UserError

OUTPUTS = ["boxes", "scores", "classes", "masks"]


class TensorDetector(nn.Module):
    """A stock detector from one (3, H, W) image to plain tensors.

    It calls the heads' parts itself, because their own `forward` counts boxes with `len`, which
    a trace would keep as a constant.
    """

    def __init__(self, model: Any, threshold: float) -> None:
        super().__init__()
        self.model = model
        # A tensor, so that the check can lower it in the very graph that is written.
        self.register_buffer("threshold", torch.tensor(threshold))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        images = self.model.preprocess_image([{"image": image}])
        features = self.model.backbone(images.tensor)
        proposals = self.model.proposal_generator(images, features)[0][0].proposal_boxes
        heads, size = self.model.roi_heads, images.image_sizes[0]
        levels, scores = [features[name] for name in heads.box_in_features], []
        is_cascade = isinstance(heads.box_head, nn.ModuleList)
        parts = heads.box_head, heads.box_predictor
        for head, predictor in zip(*parts, strict=True) if is_cascade else [parts]:
            logits, deltas = predictor(head(heads.box_pooler(levels, [proposals])))
            boxes = predictor.box2box_transform.apply_deltas(deltas, proposals.tensor)
            scores.append(logits.softmax(dim=1))
            if is_cascade:
                proposals = Boxes(boxes)
                proposals.clip(size)
        found, _ = fast_rcnn_inference_single_image(
            boxes,
            torch.stack(scores).mean(0),
            size,
            self.threshold,
            predictor.test_nms_thresh,
            predictor.test_topk_per_image,
        )
        outputs = (found.pred_boxes.tensor, found.scores, found.pred_classes)
        if not heads.mask_on:
            return outputs
        logits = heads.mask_head.layers(heads.mask_pooler(levels, [found.pred_boxes]))
        channel = found.pred_classes * int(heads.mask_head.predictor.out_channels > 1)
        rows = torch.arange(channel.shape[0], device=channel.device)
        return *outputs, logits[rows, channel].sigmoid()


@contextlib.contextmanager
def quiet_tracer() -> Iterator[None]:
    """It warns of what might not hold at other sizes, which `check_detections` then tries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        yield


def tensor_detector(model: Any, cfg: CfgNode) -> TensorDetector:
    kind = cfg.MODEL.META_ARCHITECTURE
    kind = cfg.MODEL.ROI_HEADS.NAME if kind == "GeneralizedRCNN" else kind
    if kind not in ("StandardROIHeads", "CascadeROIHeads") or cfg.MODEL.KEYPOINT_ON:
        raise UserError(
            f"TorchScript and ONNX export take Faster, Mask and Cascade R-CNN on an FPN, not "
            f"{'keypoints' if cfg.MODEL.KEYPOINT_ON else kind}. Deploy merged/ in Detectron2."
        )
    stock, _ = build_verified_stock_model(model, cfg)
    return TensorDetector(stock, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST).eval()


def description(cfg: CfgNode) -> dict[str, Any]:
    sizes = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    return {**model_metadata(cfg), "resize": sizes, "outputs": OUTPUTS[: 3 + cfg.MODEL.MASK_ON]}
