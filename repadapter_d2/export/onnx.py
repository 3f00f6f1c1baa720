"""Export to ONNX, with a script that runs the file without PyTorch."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..runs.model_folder import json_text, write_model_folder
from ..runs.verify_merge import probe_image
from ..standalone.onnx_graph import OnnxGraph
from .graph_edits import limit_nms, set_constant
from .onnx_resize import ResizingDetector, check_resize
from .traceable import TensorDetector, model_description, tensor_detector
from .verify import check_detections


def write_onnx(model: Any, cfg: CfgNode, folder: Path, resize: bool = True) -> float:
    """Export, verify and write the model. Return the largest box error, in pixels.

    With `resize`, the graph takes an image of any size and resizes it as training did.
    """
    graph, error = build_verified_graph(model, cfg, resize)
    write_onnx_folder(folder, graph, onnx_description(cfg, resize))
    return error


def write_onnx_folder(
    folder: Path, graph: bytes, description: dict[str, Any], others: dict[str, str] | None = None
) -> None:
    """Write model.onnx, model.json, infer.py and any `others`, by their names."""
    files: dict[str, bytes | str] = {"model.onnx": graph, "model.json": json_text(description)}
    write_model_folder(folder, {**files, **(others or {})}, script="infer_onnx.py")


def onnx_description(cfg: CfgNode, resize: bool) -> dict[str, Any]:
    return {**model_description(cfg), "resizes_itself": resize, "runtime": "onnxruntime"}


@torch.no_grad()
def build_verified_graph(model: Any, cfg: CfgNode, resize: bool) -> tuple[bytes, float]:
    """Return the content of model.onnx, and the largest error of its boxes in pixels."""
    import onnx

    detector, description = tensor_detector(model, cfg), onnx_description(cfg, resize)
    short_side = cfg.INPUT.MIN_SIZE_TEST if resize else 0
    output_axes = {name: {0: "detections"} for name in description["outputs"]}
    buffer = io.BytesIO()
    # Opsets before 16 move boxes.
    torch.onnx.export(
        ResizingDetector(detector, short_side, cfg.INPUT.MAX_SIZE_TEST).eval(),
        (probe_image().float(),),
        buffer,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=[*description["outputs"], "resized"],
        dynamic_axes={
            "image": {1: "height", 2: "width"},
            **output_axes,
            "resized": {1: "rows", 2: "columns"},
        },
        opset_version=18,
        dynamo=False,
    )
    proto = onnx.load_from_string(buffer.getvalue())
    limit_nms(proto.graph, detector.most_boxes_from_nms)
    onnx.helper.set_model_props(proto, {"model.json": json.dumps(description)})
    resized = proto.graph.output.pop()  # Only the check needs it.
    content = proto.SerializeToString()
    proto.graph.output.append(resized)
    return content, check_graph(proto, detector, cfg, resizes=bool(short_side))


def with_limits(graph: bytes, description: dict[str, Any], proposals: int) -> bytes:
    """Return a graph that resizes as `description` says, and keeps at most so many proposals."""
    import onnx

    proto, sizes = onnx.load_from_string(graph), description["resize"]
    set_constant(proto.graph, "detector.max_proposals", np.array(proposals, np.int64))
    if description["resizes_itself"] and sizes["short_side"]:
        sides = np.array([sizes["short_side"], sizes["longest_side"]], np.int64)
        set_constant(proto.graph, "sides", sides)
    onnx.helper.set_model_props(proto, {"model.json": json.dumps(description)})
    return proto.SerializeToString()


def check_graph(proto: Any, detector: TensorDetector, cfg: CfgNode, resizes: bool) -> float:
    """Compare an ONNX model with the stock one in `detector`, and return the largest box error.

    The model's last output is its resized image. This sets its score threshold to 0.
    """
    set_constant(proto.graph, "detector.threshold", np.array(0, np.float32))
    threads, providers = torch.get_num_threads(), ["CPUExecutionProvider"]
    graph = OnnxGraph(proto.SerializeToString(), threads=threads, providers=providers)

    def run(image: Tensor) -> tuple[Tensor, list[Tensor]]:
        *outputs, resized = map(torch.from_numpy, graph.outputs(image.numpy()))
        if resizes:
            check_resize(image, resized, cfg)
        _, y_scale, x_scale = torch.tensor(resized.shape) / torch.tensor(image.shape)
        outputs[0] *= torch.stack([x_scale, y_scale, x_scale, y_scale])
        return resized, outputs

    return check_detections(detector.model, run, detector.cross_class_nms)
