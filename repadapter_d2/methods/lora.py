"""LoRA on convolutions: each kernel, flattened to a matrix, is w0 + (alpha / rank) B A."""

from typing import Any

import torch
from detectron2.modeling import ResNet
from torch import Tensor, nn

from .base import KernelConv2d, Method, replace_layers


class LoraConv2d(KernelConv2d):
    """A frozen kernel with a low-rank update. The BN is the stock one, and trains as it would."""

    def __init__(self, layer: Any, rank: int, alpha: float) -> None:
        super().__init__(layer)
        self.weight.requires_grad_(False)
        self.scale = alpha / rank
        down = nn.Linear(self.weight[0].numel(), rank).weight
        up = torch.zeros(self.out_channels, rank)
        self.lora = nn.ParameterDict({"down": down, "up": up}).to(self.weight)

    def kernel(self, dtype: torch.dtype) -> Tensor:
        with torch.autocast(self.weight.device.type, enabled=False):
            update = self.lora["up"].to(dtype) @ self.lora["down"].to(dtype)
        return self.weight + self.scale * update.view_as(self.weight)

    def starting_state(self, pretrained: Tensor) -> dict[str, Tensor]:
        return {"lora.down": self.lora["down"], "lora.up": torch.zeros_like(self.lora["up"])}


class Lora(Method, name="lora"):
    def adapt(self, resnet: ResNet) -> None:
        self.require(self.options.RANK >= 1, "RANK", "1 or more")
        replace_layers(
            resnet, lambda layer: LoraConv2d(layer, self.options.RANK, self.options.ALPHA)
        )
