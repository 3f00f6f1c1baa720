"""An ONNX file, which runs with onnxruntime alone."""

import importlib.util
import io
import json
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..errors import UserError
from ..files import write_atomically, write_json
from .traceable import description, tensor_detector
from .verify import compare


@torch.no_grad()
def write_onnx(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("ONNX export needs two more packages: pip install onnx onnxruntime")
    import onnx
    import onnxruntime

    wrapper, buffer, about = tensor_detector(model, cfg, image), io.BytesIO(), description(cfg)
    axes = {name: {0: "detections"} for name in about["outputs"]}
    # Opset 16 is the first with aligned ROIAlign; older ones move boxes without an error.
    torch.onnx.export(
        wrapper,
        (image.float(),),
        buffer,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=about["outputs"],
        dynamic_axes={"image": {1: "height", 2: "width"}, **axes},
        opset_version=16,
        dynamo=False,
    )
    graph = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(graph, {"model.json": json.dumps(about)})
    content = graph.SerializeToString()

    (threshold,) = (tensor for tensor in graph.graph.initializer if tensor.name == "threshold")
    threshold.raw_data = bytes(4)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(
        graph.SerializeToString(), options, ["CPUExecutionProvider"]
    )

    def run(x: Tensor) -> list[Tensor]:
        return [torch.from_numpy(output) for output in session.run(None, {"image": x.numpy()})]

    error = compare(wrapper.model, run, image)
    write_json(folder / "model.json", about)
    write_atomically(folder / "model.onnx", content)
    return error
