"""The part of an ONNX graph that resizes the image as Detectron2 does."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from torch import Tensor, nn

from ..utils.errors import UserError

#: In grey levels. The check rounds its input, and a half may round either way.
RESIZE_TOLERANCE = 2


class AntialiasedResize(torch.autograd.Function):
    """Pillow's bilinear filter, which ONNX has but PyTorch's exporter does not translate to."""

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


class ResizingDetector(nn.Module):
    """Resizes as `ResizeShortestEdge` does, and returns boxes in the input's pixels.

    With a `short_side` of 0 it only calls the detector.
    """

    def __init__(self, detector: nn.Module, short_side: int, longest_side: int) -> None:
        super().__init__()
        self.detector, self.short_side, self.longest_side = detector, short_side, longest_side

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        if not self.short_side:
            return self.detector(image)
        size = torch._shape_as_tensor(image)[1:].double()
        scale = torch.minimum(self.short_side / size.min(), self.longest_side / size.max())
        new_size = (size * scale + 0.5).floor().clamp(min=1)
        # As Pillow does it: first the width and then the height, with rounding after each.
        resized = image[None]
        for step_size in (torch.stack([size[0], new_size[1]]), new_size):
            shape = torch.cat([torch.tensor([1, 3]), step_size.long()])
            resized = (AntialiasedResize.apply(resized, shape) + 0.5).floor()
        boxes, *others = self.detector(resized[0])
        xyxy_scale = (size / new_size).float()[[1, 0, 1, 0]]
        return boxes * xyxy_scale, *others


def resized_image_name(graph: Any) -> str:
    """Return the name of the resized and rounded image in a `ResizingDetector`'s graph."""

    def consumer_of(node: Any) -> Any:
        return next(other for other in graph.node if node.output[0] in other.input)

    resizes = [
        node for node in graph.node if any(each.name == "antialias" for each in node.attribute)
    ]
    add_half = consumer_of(resizes[-1])
    floor = consumer_of(add_half)
    return floor.output[0]


def check_resize(image: Tensor, resized: Tensor, cfg: CfgNode) -> None:
    """Refuse the export unless `resized` is what Detectron2 makes of `image`."""
    pixels = image.permute(1, 2, 0).round().byte().numpy()
    stock = ResizeShortestEdge([cfg.INPUT.MIN_SIZE_TEST], cfg.INPUT.MAX_SIZE_TEST, "choice")
    expected = torch.tensor(stock.get_transform(pixels).apply_image(pixels)).permute(2, 0, 1)
    if expected.shape != resized.shape or (expected - resized).abs().max() > RESIZE_TOLERANCE:
        raise UserError(
            "The ONNX graph does not resize as Detectron2 does, so it was not written. Export "
            "with --no-resize, which leaves resizing to infer.py."
        )
