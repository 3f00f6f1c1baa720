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
    """Wraps a stock detector, to take one (3, H, W) image and return the tensors in OUTPUTS.

    It calls the heads' parts itself, because their own `forward` counts boxes with `len`, which
    a trace would keep as a constant.
    """

    def __init__(self, model: Any, threshold: float) -> None:
        super().__init__()
        self.model = model
        # A tensor, so that the check can lower it in the very graph that is written.
        self.register_buffer("threshold", torch.tensor(float(threshold)))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        images = self.model.preprocess_image([{"image": image}])
        features = self.model.backbone(images.tensor)
        proposals = self.model.proposal_generator(images, features)[0][0].proposal_boxes
        heads, size = self.model.roi_heads, images.image_sizes[0]
        levels = [features[name] for name in heads.box_in_features]
        is_cascade = isinstance(heads.box_head, nn.ModuleList)
        if is_cascade:
            stages = list(zip(heads.box_head, heads.box_predictor, strict=True))
        else:
            stages = [(heads.box_head, heads.box_predictor)]
        scores = []
        for head, predictor in stages:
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
        is_class_agnostic = heads.mask_head.predictor.out_channels == 1
        channel = torch.zeros_like(found.pred_classes) if is_class_agnostic else found.pred_classes
        rows = torch.arange(channel.shape[0], device=channel.device)
        return *outputs, logits[rows, channel].sigmoid()


@contextlib.contextmanager
def quiet_tracer() -> Iterator[None]:
    """Silence the tracer's warnings about other image sizes, which `check_detections` tries."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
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
    return TensorDetector(stock, cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST).eval()


def model_description(cfg: CfgNode) -> dict[str, Any]:
    """Return the content of model.json."""
    outputs = OUTPUTS if cfg.MODEL.MASK_ON else OUTPUTS[:3]
    sizes = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    return {**model_metadata(cfg), "resize": sizes, "outputs": outputs}
