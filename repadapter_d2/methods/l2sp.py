"""L2-SP: fine-tuning whose kernels decay towards the pretrained ones instead of zero."""

from typing import Any

import torch
from detectron2.modeling import ResNet
from torch import Tensor

from .base import KernelConv2d, Method, replace_layers


class AnchoredConv2d(KernelConv2d):
    """A stock layer that remembers its pretrained kernel as `anchor`."""

    anchor: Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.register_buffer("anchor", layer.weight.detach().clone())

    def starting_state(self, pretrained: Tensor) -> dict[str, Tensor]:
        return {"anchor": pretrained}


class L2SP(Method, name="l2sp"):
    weight_decay = False

    def adapt(self, resnet: ResNet) -> None:
        self.require(self.options.WEIGHT >= 0, "WEIGHT", "0 or more")
        replace_layers(resnet, AnchoredConv2d)

    def penalties(self, resnet: ResNet) -> dict[str, Tensor]:
        layers = [layer for layer in resnet.modules() if isinstance(layer, AnchoredConv2d)]
        if not layers:
            return {}
        distances = [(layer.weight - layer.anchor).square().sum() for layer in layers]
        return {"loss_l2sp": self.options.WEIGHT / 2 * torch.stack(distances).sum()}
