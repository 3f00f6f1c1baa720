"""Check that a merged model computes the same features as the trained one."""

import contextlib
import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import Tensor, nn

from ..config.defaults import stock_config
from ..config.nodes import with_overrides
from ..layers.block import RepAdapterConv2d, conv_settings
from ..methods.base import conv_layers
from ..modeling.builders import find_resnet
from ..modeling.detector import backbone_input
from ..utils.errors import UserError
from ..utils.scenes import draw_scene
from .merging import as_float32, merged_state, stock_settings

#: In float64 the merge is exact. Networks amplify its rounding, 1e-16, by up to a million.
FEATURE_TOLERANCE = 1e-8


def probe_image() -> Tensor:
    """Return the generated scene, (3, H, W) uint8, on which merges and exports are verified."""
    pixels, _ = draw_scene(np.random.default_rng(0), 128)
    return torch.from_numpy(pixels).permute(2, 0, 1)


@torch.no_grad()
def build_verified_stock_model(model: Any, cfg: CfgNode, stock: Any = None) -> tuple[Any, float]:
    """Load the merged weights into a stock model. Return it, and its features' relative error.

    Unless `stock` is given, it is built from the exported settings, with a confidence threshold
    of 0 so that it detects something in any image.
    """
    state, image = merged_state(model, cfg), probe_image()
    require_finite(as_float32(state))
    if stock is None:
        no_threshold = {
            "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0,
            "MODEL.RETINANET.SCORE_THRESH_TEST": 0.0,
        }
        stock = build_model(with_overrides(stock_config(stock_settings(cfg)), no_threshold))
    stock.double().eval().load_state_dict(state)
    # One model in float64 at a time, as this is where a run needs the most memory.
    del state
    stock_features = stock.backbone(float64_input(stock, image))
    stock.float()
    error = check_features(stock_features, model.backbone, float64_input(model, image))
    if not cfg.MODEL.LOAD_PROPOSALS:
        require_finite_outputs(stock, image)
    return stock.requires_grad_(False), error


def copy_with_stock_resnet(model: Any) -> Any:
    """Return a copy of the model on the CPU whose ResNet has stock conv + FrozenBN layers."""
    copied = copy.deepcopy(model).cpu()
    _, resnet = find_resnet(copied)
    for name, layer in list(conv_layers(resnet)):
        norm = FrozenBatchNorm2d(layer.out_channels, layer.norm.eps)
        resnet.set_submodule(name, Conv2d(**conv_settings(layer), norm=norm))
    return copied


def require_finite(tensors: dict[str, Tensor]) -> None:
    if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"The model has NaN or infinity in {broken[0]}, so it was not written.")


def require_finite_outputs(model: Any, image: Tensor) -> None:
    """Run the detector, and refuse it if any convolution or linear layer gives NaN or infinity."""
    sums: dict[str, Tensor] = {}

    def record(name: str, layer: nn.Module, inputs: Any, output: Tensor) -> None:
        sums[name] = output.sum()

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        model([{"image": image}])
    require_finite(sums)


def float64_input(model: Any, image: Tensor) -> Tensor:
    """Return the image as the model's backbone takes it, in float64 on the CPU."""
    return backbone_input(model, [image.double()]).cpu()


def check_features(exported: dict[str, Tensor], trained: nn.Module, x: Tensor) -> float:
    """Compare float64 feature maps with those that the `trained` backbone computes from `x`.

    Return the largest relative error, or refuse if it is above FEATURE_TOLERANCE.
    """
    trained = copy.deepcopy(trained).to("cpu", torch.float64).eval()
    for block in trained.modules():
        if isinstance(block, RepAdapterConv2d):
            block.fuse = False  # The two branches as written are independent of the merge.
    expected = trained(x)
    errors = [
        (features - expected[name]).norm() / expected[name].norm().clamp(min=1e-300)
        for name, features in exported.items()
    ]
    error = float(torch.stack(errors).max())
    if not error <= FEATURE_TOLERANCE:  # NaN fails too.
        raise UserError(
            f"The merged model's features differ from the trained model's by {error:.1e} "
            f"(relative, in float64; the limit is {FEATURE_TOLERANCE}), so it was not written."
        )
    return error
