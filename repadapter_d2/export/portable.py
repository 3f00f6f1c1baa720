"""TorchScript and ONNX files, which run without Detectron2."""

import importlib.util
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.modeling.roi_heads.fast_rcnn import fast_rcnn_inference_single_image
from torch import Tensor, nn

from ..errors import UserError
from ..files import write_atomically, write_json
from .merged import merged_file, record, stock_config, stock_detector, stock_settings, verify

OUTPUTS = ["boxes", "scores", "classes", "masks"]
BOX_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.01, 1e-4, 1e-3


class TensorDetector(nn.Module):
    """A stock detector from one (3, H, W) image to plain tensors.

    It calls the heads' parts itself, because their own `forward` counts boxes with `len`, which
    a trace would keep as a constant.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        images = self.model.preprocess_image([{"image": image}])
        features = self.model.backbone(images.tensor)
        proposals = self.model.proposal_generator(images, features)[0][0].proposal_boxes
        heads, predictor = self.model.roi_heads, self.model.roi_heads.box_predictor
        levels = [features[name] for name in heads.box_in_features]
        logits, deltas = predictor(heads.box_head(heads.box_pooler(levels, [proposals])))
        found, _ = fast_rcnn_inference_single_image(
            predictor.box2box_transform.apply_deltas(deltas, proposals.tensor),
            logits.softmax(dim=1),
            images.image_sizes[0],
            predictor.test_score_thresh,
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


@torch.no_grad()
def write_torchscript(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    wrapper, buffer = tensor_detector(model, cfg, image), io.BytesIO()
    traced = torch.jit.trace(wrapper, image.float(), check_trace=False)
    torch.jit.save(traced, buffer, {"model.json": json.dumps(description(cfg))})
    error = compare(wrapper.model, torch.jit.load(io.BytesIO(buffer.getvalue())), image)
    write_json(folder / "model.json", description(cfg))
    write_atomically(folder / "model.ts", buffer.getbuffer())
    return error


@torch.no_grad()
def write_onnx(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("ONNX export needs two more packages: pip install onnx onnxruntime")
    import onnx
    import onnxruntime

    wrapper, buffer = tensor_detector(model, cfg, image), io.BytesIO()
    names = OUTPUTS[: 3 + cfg.MODEL.MASK_ON]
    axes = {"image": {1: "height", 2: "width"}} | {name: {0: "detections"} for name in names}
    # Opset 16 is the first with aligned ROIAlign; older ones move boxes without an error.
    torch.onnx.export(
        wrapper,
        (image.float(),),
        buffer,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=names,
        dynamic_axes=axes,
        opset_version=16,
        dynamo=False,
    )
    graph = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(graph, {"model.json": json.dumps(description(cfg))})
    content = graph.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(x: Tensor) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(None, {"image": x.numpy()})]

    error = compare(wrapper.model, run, image)
    write_json(folder / "model.json", description(cfg))
    write_atomically(folder / "model.onnx", content)
    return error


def tensor_detector(model: Any, cfg: CfgNode, image: Tensor) -> TensorDetector:
    if (heads := cfg.MODEL.ROI_HEADS.NAME) != "StandardROIHeads":
        raise UserError(f"TorchScript and ONNX export need StandardROIHeads, not {heads}.")
    stock = stock_detector(stock_config(stock_settings(cfg)), merged_file(model, cfg)["model"])
    verify(model, stock, image)
    return TensorDetector(stock.requires_grad_(False)).eval()


def description(cfg: CfgNode) -> dict[str, Any]:
    sizes = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "longest_side": cfg.INPUT.MAX_SIZE_TEST}
    return {**record(cfg), "resize": sizes, "outputs": OUTPUTS[: 3 + cfg.MODEL.MASK_ON]}


def compare(stock: Any, exported: Callable[[Tensor], Sequence[Tensor]], image: Tensor) -> float:
    """Run both at the traced size, at two others and on a blank. Returns the largest box error."""
    scales = [(1, 1), (0.7, 0.9), (1.3, 1.1)]
    images = [F.interpolate(image[None].float(), None, s, "bilinear")[0] for s in scales]
    worst = 0.0
    for x in [*images, torch.full((3, 33, 47), 128.0)]:
        want = stock.inference([{"image": x}], do_postprocess=False)[0]
        errors = box_errors(want, *exported(x))
        # Rounding can tip a near tie in NMS or at a threshold, so one in twenty may go unmatched.
        if (lost := int(errors.isinf().sum())) > len(errors) // 20:
            raise UserError(
                f"On a {x.shape[2]}x{x.shape[1]} image {lost} of {len(errors)} detections differ "
                "between the export and PyTorch, so it was not written."
            )
        worst = max([worst, *errors[errors.isfinite()].tolist()])
    return worst


def box_errors(want: Any, boxes: Tensor, scores: Tensor, classes: Tensor, *masks: Tensor) -> Tensor:
    """For each detection on the longer side, the distance to its twin; infinite if it has none."""
    distance = (want.pred_boxes.tensor[:, None] - boxes).abs().amax(2)
    same = (distance <= BOX_TOLERANCE) & (want.pred_classes[:, None] == classes)
    same &= (want.scores[:, None] - scores).abs() <= SCORE_TOLERANCE
    if masks:
        same &= (want.pred_masks - masks[0]).abs().amax((2, 3)) <= MASK_TOLERANCE
    distance = distance.where(same, torch.inf)
    longer_first = distance if len(want) >= len(boxes) else distance.T
    return F.pad(longer_first, (0, 1), value=torch.inf).amin(1)
