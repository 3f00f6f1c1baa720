"""An ONNX file that resizes by itself, and a script that runs it with onnxruntime alone."""

import importlib.util
import io
import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from torch import Tensor, nn

from ..runs.verify_merge import probe_image
from ..utils.errors import UserError
from ..utils.files import write_atomically, write_json
from .traceable import description, tensor_detector
from .verify import check_detections


class Resize(torch.autograd.Function):
    """Pillow's bilinear filter, which the exporter does not know under PyTorch's name."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, shape: Tensor) -> Tensor:
        return F.interpolate(images, shape[2:].tolist(), mode="bilinear", antialias=True)

    @staticmethod
    def symbolic(graph: Any, images: Any, shape: Any) -> Any:
        none = graph.op("prim::Constant")
        none.setType(torch._C.OptionalType.ofTensor())
        settings = {"mode_s": "linear", "antialias_i": 1, "exclude_outside_i": 1}
        resized = graph.op("Resize", images, none, none, shape, **settings)
        return resized.setType(images.type().with_sizes([1, 3, None, None]))


class AnySize(nn.Module):
    """Resizes as Detectron2's ResizeShortestEdge does, and gives boxes in the input's pixels."""

    def __init__(self, detector: nn.Module, short: int, longest: int) -> None:
        super().__init__()
        self.detector, self.short, self.longest = detector, short, longest

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        if not self.short:
            return self.detector(image)
        size = torch._shape_as_tensor(image)[1:].double()
        scale = torch.minimum(self.short / size.min(), self.longest / size.max())
        new = (size * scale + 0.5).floor().clamp(min=1)
        # As Pillow does it: across and then down, rounding to whole values after each.
        resized = image[None]
        for shape in (torch.stack([size[0], new[1]]), new):
            resized = Resize.apply(resized, torch.cat([torch.tensor([1, 3]), shape.long()]))
            resized = (resized + 0.5).floor()
        boxes, *rest = self.detector(resized[0])
        return boxes * (size / new).float()[[1, 0, 1, 0]], *rest


@torch.no_grad()
def write_onnx(model: Any, cfg: CfgNode, folder: Path) -> float:
    graph, error = verified_graph(model, cfg)
    write_graph(folder, graph, cfg)
    return error


def write_graph(folder: Path, graph: bytes, cfg: CfgNode) -> None:
    write_json(folder / "model.json", described(cfg))
    write_atomically(folder / "infer.py", Path(__file__).with_name("standalone.py").read_bytes())
    write_atomically(folder / "model.onnx", graph)


def described(cfg: CfgNode) -> dict[str, Any]:
    return {**description(cfg), "resizes_itself": True}


@torch.no_grad()
def verified_graph(model: Any, cfg: CfgNode) -> tuple[bytes, float]:
    if not all(map(importlib.util.find_spec, ("onnx", "onnxruntime"))):
        raise UserError("ONNX export needs two more packages: pip install onnx onnxruntime")
    import onnx

    detector, buffer, about = tensor_detector(model, cfg), io.BytesIO(), described(cfg)
    axes = {name: {0: "detections"} for name in about["outputs"]}
    # Opset 18 is the first whose Resize filters as Pillow does. Those before 16 also move boxes.
    torch.onnx.export(
        AnySize(detector, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST).eval(),
        (probe_image().float(),),
        buffer,  # type: ignore[arg-type]
        input_names=["image"],
        output_names=about["outputs"],
        dynamic_axes={"image": {1: "height", 2: "width"}, **axes},
        opset_version=18,
        dynamo=False,
    )
    graph = onnx.load_from_string(buffer.getvalue())
    onnx.helper.set_model_props(graph, {"model.json": json.dumps(about)})
    content = graph.SerializeToString()

    # For the check alone: no threshold, and the resized image as one more output.
    (threshold,) = (x for x in graph.graph.initializer if x.name == "detector.threshold")
    threshold.raw_data = bytes(4)
    nodes = graph.graph.node
    inner = [n.output[0] for n in nodes if any(x.name == "antialias" for x in n.attribute)][-1:]
    for _ in ("Add", "Floor"):
        inner = [node.output[0] for node in nodes if node.input[:1] == inner != []]
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    session = open_session(graph.SerializeToString())

    def run(x: Tensor) -> tuple[Tensor, list[Tensor]]:
        outputs = [torch.from_numpy(y) for y in session.run(None, {"image": x.numpy()})]
        resized = outputs.pop()[0] if inner else x
        check_resize(x, resized, cfg)
        outputs[0] *= (torch.tensor(resized.shape) / torch.tensor(x.shape))[[2, 1, 2, 1]]
        return resized, outputs

    return content, check_detections(detector.model, run)


def check_resize(x: Tensor, resized: Tensor, cfg: CfgNode) -> None:
    pixels = x.permute(1, 2, 0).round().byte().numpy()
    stock = ResizeShortestEdge([cfg.INPUT.MIN_SIZE_TEST], cfg.INPUT.MAX_SIZE_TEST, "choice")
    wanted = torch.tensor(stock.get_transform(pixels).apply_image(pixels)).permute(2, 0, 1)
    # Its input was rounded, and a half may round either way.
    if wanted.shape != resized.shape or (wanted - resized).abs().max() > 2:
        raise UserError("The export resizes otherwise than Detectron2 does, so it was not written.")


def open_session(graph: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
