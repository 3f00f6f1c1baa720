"""The checks that an export passes before it is written."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import Tensor, nn

from ..config import derived, stock_config
from ..errors import UserError
from ..layers import RepAdapterConv2d
from ..layers.block import conv_settings
from ..methods.base import conv_layers
from ..modeling.builders import find_resnet
from ..modeling.detector import backbone_input
from ..runs.stock import as_float32, merged_state, stock_settings

#: In float64 the fold is exact. Networks amplify its rounding, 1e-16, by up to a million.
TOLERANCE = 1e-8
BOX_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.01, 1e-4, 1e-3
TRIES = 5


@torch.no_grad()
def verified_stock(model: Any, cfg: CfgNode, image: Tensor, stock: Any = None) -> tuple[Any, float]:
    """The stock model, built from its own settings unless given, and its features' relative error.

    Its score threshold is 0, so that it detects something in any image.
    """
    state = merged_state(model, cfg)
    require_finite(as_float32(state))
    thresholds = {f"MODEL.{head}.SCORE_THRESH_TEST": 0.0 for head in ("ROI_HEADS", "RETINANET")}
    stock = stock or build_model(derived(stock_config(stock_settings(cfg)), thresholds))
    stock.double().eval().load_state_dict(state)
    x, ours = (float64_input(each, image) for each in (stock, model))
    error = checked_error(stock.backbone(x), model.backbone, ours)

    outputs: dict[str, Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda _, __, y, name=name: outputs.update({name: y.sum()}))
        for name, layer in stock.named_modules()
        if isinstance(layer, nn.Conv2d | nn.Linear)
    ]
    stock.float()
    if not cfg.MODEL.LOAD_PROPOSALS:
        stock([{"image": image}])
    for hook in hooks:
        hook.remove()
    require_finite(outputs)
    return stock.requires_grad_(False), error


def plain_twin(model: Any) -> Any:
    """For a model that no config describes: a copy on the CPU whose ResNet has stock layers."""
    twin = copy.deepcopy(model).cpu()
    resnet = find_resnet(twin)[1]
    for name, layer in list(conv_layers(resnet)):
        norm = FrozenBatchNorm2d(layer.out_channels, layer.norm.eps)
        resnet.set_submodule(name, Conv2d(**conv_settings(layer), norm=norm))
    return twin


def require_finite(tensors: dict[str, Tensor]) -> None:
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"The model has NaN or infinity in {broken[0]}, so it was not written.")


def float64_input(model: Any, image: Tensor) -> Tensor:
    return backbone_input(model, [image.double()]).cpu()


def checked_error(exported: dict[str, Tensor], trained: nn.Module, x: Tensor) -> float:
    """The largest relative error of float64 feature maps, against the branches run as written."""
    trained = copy.deepcopy(trained).to("cpu", torch.float64).eval()
    for block in trained.modules():
        if isinstance(block, RepAdapterConv2d):
            block.fuse = False
    expected = trained(x)
    errors = [
        (y - expected[n]).norm() / expected[n].norm().clamp(min=1e-300) for n, y in exported.items()
    ]
    if not (error := float(torch.stack(errors).max())) <= TOLERANCE:
        raise UserError(
            f"The merged model's features differ from the trained model's by {error:.1e} "
            f"(relative, in float64; the limit is {TOLERANCE}), so it was not written."
        )
    return error


def compare(
    stock: Any, exported: Callable[[Tensor], tuple[Tensor, Sequence[Tensor]]], image: Tensor
) -> float:
    """Match every detection at the traced size and three others. Returns the largest box error.

    `exported` returns the image as its detector saw it, and the outputs in that image's pixels.
    Rounding can tip a near tie in NMS. Noise moves a tie and leaves a fault, so a size is retried.
    """
    worst, generator = 0.0, torch.Generator().manual_seed(0)
    for scale in [(1, 1), (0.7, 0.9), (1.3, 1.1), (0.26, 0.37)]:
        resized = F.interpolate(image[None].float(), None, scale, "bilinear")[0]
        for _ in range(TRIES):
            x = (resized + 4 * torch.randn(resized.shape, generator=generator)).clamp(0, 255)
            seen, found = exported(x.to(stock.device))
            want = stock.inference([{"image": seen}], do_postprocess=False)[0]
            errors = box_errors(want, *found)
            if len(want) == len(found[0]) > 0 and errors.isfinite().all():
                worst = max(worst, float(errors.max()))
                break
        else:
            raise UserError(
                f"On a {x.shape[2]}x{x.shape[1]} image PyTorch finds {len(want)} objects and the "
                f"export {len(found[0])}, and {int(errors.isinf().sum())} detections differ. It "
                "was not written, since that does not show them to be the same."
            )
    return worst


def box_errors(want: Any, boxes: Tensor, scores: Tensor, classes: Tensor, *masks: Tensor) -> Tensor:
    """For each wanted detection, the distance to its twin; infinite if it has none."""
    distance = (want.pred_boxes.tensor[:, None] - boxes).abs().amax(2)
    same = (distance <= BOX_TOLERANCE) & (want.pred_classes[:, None] == classes)
    same &= (want.scores[:, None] - scores).abs() <= SCORE_TOLERANCE
    if want.has("pred_masks"):
        same &= (want.pred_masks - masks[0]).abs().amax((2, 3)) <= MASK_TOLERANCE
    return F.pad(distance.where(same, torch.inf), (0, 1), value=torch.inf).amin(1)
