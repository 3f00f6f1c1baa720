"""The part of an ONNX graph that resizes the image as Detectron2 does."""

import torch
from detectron2.config import CfgNode
from detectron2.data.transforms import ResizeShortestEdge
from torch import Tensor, nn

from ..utils.errors import UserError

#: In grey levels. The check rounds its input, and a half may round either way.
RESIZE_TOLERANCE = 2


class ResizingDetector(nn.Module):
    """Resizes as `ResizeShortestEdge` does, and returns boxes in the input's pixels.

    Its last output is the resized image. With a `short_side` of 0 that is the image itself.
    """

    sides: Tensor

    def __init__(self, detector: nn.Module, short_side: int, longest_side: int) -> None:
        super().__init__()
        self.detector, self.resizes = detector, bool(short_side)
        # A tensor, so that it can be changed in the finished graph.
        self.register_buffer("sides", torch.tensor([[short_side], [longest_side]]))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        if not self.resizes:
            return *self.detector(image), image + 0  # An output cannot share the input's name.
        # Sizes stay whole numbers, which a runtime does not round to a lower precision.
        size = torch._shape_as_tensor(image)[1:]
        own_sides = torch.stack([size.min(), size.max()])[:, None]
        by_each_side = divide(2 * size * self.sides + own_sides, 2 * own_sides)
        new_size = torch.minimum(by_each_side[0], by_each_side[1]).clamp(min=1)
        # As Pillow does it: first the width and then the height, with rounding after each.
        # Each permutation moves only one axis, for which runtimes have a fast kernel.
        columns = resample(image.permute(2, 0, 1).flatten(1)[None], size[1], new_size[1])
        rows = columns.reshape(-1, 3, image.shape[1]).permute(1, 2, 0)
        resized = resample(rows, size[0], new_size[0])
        boxes, *others = self.detector(resized)
        xyxy_scale = (size.float() / new_size.float())[[1, 0, 1, 0]]
        return boxes * xyxy_scale, *others, resized


def resample(lines: Tensor, length: Tensor, new_length: Tensor) -> Tensor:
    """Resize the second of three axes with Pillow's bilinear filter, and round to whole values.

    ONNX has this filter in its Resize, but OpenVINO computes that wrongly with no error.
    """
    # Positions count in steps of 1 / (2 * new_length) input pixels, so that all are whole.
    pixel = 2 * new_length
    radius = 2 * torch.maximum(length, new_length)
    centres = (2 * torch.arange(new_length)[:, None] + 1) * length  # type: ignore[call-overload]
    first = divide((centres - radius + new_length).clamp(min=0), pixel)
    indices = first + torch.arange(divide(2 * radius + pixel - 1, pixel))  # type: ignore[call-overload]
    distances = (indices * pixel + new_length - centres).abs()
    weights = (radius - distances).clamp(min=0).float() * (indices < length).float()
    nearby = lines[:, torch.minimum(indices, length - 1)]
    # The sums are whole too, and the quarter has every runtime round a half in the same direction.
    totals = weights.sum(1)[:, None, None]
    rounded = ((weights[:, None] @ nearby + (totals / 2 + 0.25)) / totals).floor()
    return rounded.squeeze(2)


def divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide whole numbers that are not negative, and round down."""
    return torch.div(numerator, denominator, rounding_mode="trunc")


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
