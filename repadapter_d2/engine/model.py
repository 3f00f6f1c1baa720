"""The detector as it is trained: stock keys and results, with faster parts."""

from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d, NaiveSyncBatchNorm
from detectron2.layers import ROIAlign as StockROIAlign
from detectron2.modeling import build_model
from detectron2.modeling.poolers import ROIPooler
from fvcore.nn.precise_bn import get_bn_modules

from ..backbone import find_resnet
from ..layers.cpu_conv import convolve
from ..layers.norms import at_least_float32
from ..layers.roi_align import ROIAlign
from ..layers.sparse_conv import SparseGradientConv
from ..methods.base import conv_layers


class FasterConv2d(Conv2d):
    """Detectron2's layer, with the weight gradient of `convolve`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = convolve(self, x, self.weight, self.bias)
        x = x if self.norm is None else self.norm(x)
        return x if self.activation is None else self.activation(x)


class Float32SyncBatchNorm(NaiveSyncBatchNorm):
    """Detectron2's layer takes E[x²] − E[x]² in bfloat16 if given that, and can get below zero."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(at_least_float32(x)).to(x.dtype)


SUBCLASSES = {Conv2d: FasterConv2d, NaiveSyncBatchNorm: Float32SyncBatchNorm}


def build_detector(cfg: CfgNode) -> Any:
    model = build_model(cfg).to(memory_format=torch.channels_last)
    for pooler in [module for module in model.modules() if isinstance(module, ROIPooler)]:
        for level, stock in enumerate(pooler.level_poolers):
            if isinstance(stock, StockROIAlign) and stock.aligned:
                size = stock.output_size[0]
                pooler.level_poolers[level] = ROIAlign(
                    size, stock.spatial_scale, stock.sampling_ratio
                )
    for module in model.modules():
        if type(module) in SUBCLASSES:  # In place: the FPN and heads keep their own lists.
            module.__class__ = SUBCLASSES[type(module)]
    rpn = cfg.MODEL.RPN
    # On CPU only: finding the pixels would make a GPU wait for the host.
    if cfg.MODEL.DEVICE == "cpu" and rpn.HEAD_NAME == "StandardRPNHead" and len(rpn.CONV_DIMS) == 1:
        head = model.proposal_generator.rpn_head
        head.conv = SparseGradientConv(head.conv)
    return model


def trainable_parameters(module: torch.nn.Module) -> int:
    return sum(p.numel() for p in module.parameters() if p.requires_grad)


def describe(model: Any, cfg: CfgNode) -> str:
    """What was adapted, what is frozen and how much trains."""
    resnet = find_resnet(model)[1]
    layers = [layer for _, layer in conv_layers(resnet)]
    frozen = sum(not trainable_parameters(layer) for layer in layers)
    batch = bool(get_bn_modules(resnet))
    statistics = f"batch statistics ({cfg.MODEL.RESNETS.NORM})" if batch else "fixed statistics"
    inside = trainable_parameters(resnet)
    return (
        f"ResNet-{cfg.MODEL.RESNETS.DEPTH} by {cfg.MODEL.TRANSFER.METHOD}: {len(layers) - frozen} "
        f"conv + BN layers adapted, {frozen} frozen, {statistics}. Training {inside / 1e6:.2f} M "
        f"parameters in it and {(trainable_parameters(model) - inside) / 1e6:.2f} M outside."
    )
