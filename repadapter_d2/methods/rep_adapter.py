"""Rep-Adapter: a frozen and a tuned branch in every layer, and the paper's ablations."""

from typing import Any

import torch
from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..layers import FixedBatchNorm2d, RepAdapterConv2d, SyncedBatchNorm2d
from ..layers.block import ConvNorm, conv_settings, register_premerge_hooks
from .base import KernelConv2d, Method, replace_layers

NORM_CLASSES = {"BN": nn.BatchNorm2d, "FrozenBN": FixedBatchNorm2d}


class SharedNormConv2d(KernelConv2d):
    """The ablation with one BN after the sum: BN(conv(x, (1 - share) w0 + share w))."""

    def __init__(self, layer: Any, norm: nn.Module, share: float) -> None:
        super().__init__(layer, norm)
        self.tuned = nn.Conv2d(**conv_settings(layer))
        self.weight.requires_grad_(False)
        self.share = share
        self.load_state_dict(dict(layer.state_dict()))

    def kernel(self, dtype: torch.dtype) -> Tensor:
        return self.weight.to(dtype).lerp(self.tuned.weight.to(dtype), self.share)

    def starting_state(self, pretrained: Tensor) -> dict[str, Tensor]:
        return {"tuned.weight": pretrained}


class RepAdapter(Method, name="rep_adapter"):
    def adapt(self, resnet: ResNet) -> None:
        options = self.options
        self.require(0 < options.SHARE <= 1, "SHARE", "above 0 and at most 1")
        branches = ("",) if options.SHARED_NORM else ("", "frozen", "tuned")
        allowed = '"frozen" or "tuned", and needs a BN in each branch'
        self.require(options.RANDOM_BRANCH in branches, "RANDOM_BRANCH", allowed)
        replace_layers(resnet, self._block)
        # By stage, so that DDP can exchange a stage's gradients during the earlier ones' backward.
        for stage in resnet.stages:
            register_premerge_hooks(stage)

    def _block(self, layer: Any) -> nn.Module:
        options = self.options
        norm_class = NORM_CLASSES.get(self.cfg.MODEL.RESNETS.NORM, SyncedBatchNorm2d)
        block: ConvNorm
        if options.SHARED_NORM:
            block = SharedNormConv2d(layer, norm_class(layer.out_channels), options.SHARE)
        else:
            block = RepAdapterConv2d(
                layer,
                layer.norm,
                norm_class=norm_class,
                share=options.SHARE,
                fuse=options.FUSE,
                random_branch=options.RANDOM_BRANCH,
            )
        block.norm.weight.requires_grad_(options.TRAIN_DELTA)
        block.weight.requires_grad_(options.TRAIN_FROZEN_KERNEL)
        return block

    def resting(self, resnet: ResNet, step: int) -> list[nn.Parameter]:
        if not self.options.ALTERNATE:
            return []
        kernels_rest = step % 2 == 1
        return [p for p in resnet.parameters() if (p.dim() == 4) == kernels_rest]

    def merge_layer(self, layer: Any) -> dict[str, Tensor]:
        if isinstance(layer, RepAdapterConv2d):
            return layer.merged_state()
        return super().merge_layer(layer)
