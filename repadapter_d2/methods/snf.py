"""SNF: a frozen ResNet whose blocks compute f(x) + F(x), with a normalising flow f.

Its paper gives no placement for a ResNet. Ours: f acts on every shortcut, after the projection
where there is one, and before the block's last ReLU.
"""

import math
from collections import OrderedDict
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.modeling import ResNet
from torch import Tensor, nn

from .base import CannotMerge, Method


class Flow(nn.Module):
    """exp(s) x + m per channel, then planar layers z + u tanh(wᵀz + b) at each pixel."""

    def __init__(self, channels: int, planar_layers: int, penalised: bool) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(channels))
        self.shift = nn.Parameter(torch.zeros(channels))
        self.planar = nn.ModuleList(Planar(channels) for _ in range(planar_layers))
        self.penalised = penalised
        #: The latest pass's mean positive log-determinant, if penalised.
        self.expansion: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = self.log_scale.exp().to(x.dtype), self.shift.to(x.dtype)
        z = torch.addcmul(shift[:, None, None], x, scale[:, None, None])
        log_det = self.log_scale.sum()
        for layer in self.planar:
            z, own_log_det = layer(z)
            log_det = log_det + own_log_det
        if self.penalised and self.training:
            self.expansion = log_det.relu().mean()
        return z

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "expansion": None}  # Part of a graph, which cannot be copied.

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        # Plain weights hold no flow; it stays as it is.
        for name, value in self.state_dict().items():
            state_dict.setdefault(prefix + name, value)
        super()._load_from_state_dict(state_dict, prefix, *args)


class Planar(nn.Module):
    """One planar flow layer, z + u tanh(wᵀz + b), applied at each pixel."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.u = nn.Parameter(torch.zeros(channels))
        self.w = nn.Parameter(torch.randn(channels) / math.sqrt(channels))
        self.b = nn.Parameter(torch.zeros(1))

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and each pixel's log-determinant."""
        # The layer is invertible while wᵀu > -1. ELU holds it there, and leaves u = 0 alone.
        raw = (self.w * self.u).sum()
        slope = F.elu(raw, alpha=0.99)
        u = self.u + (slope - raw) * self.w / self.w.square().sum()
        gate = F.conv2d(z, self.w[None, :, None, None], self.b).tanh()
        log_det = torch.log1p(slope * (1 - gate.to(slope.dtype).square()))
        return torch.addcmul(z, gate.to(z.dtype), u.to(z.dtype)[:, None, None]), log_det


class SNF(Method, name="snf"):
    def adapt(self, resnet: ResNet) -> None:
        options = self.options
        self.require(options.LAYERS >= 1, "LAYERS", "1 or more")
        self.require(options.PENALTY >= 0, "PENALTY", "0 or more")
        blocks = [b for stage in resnet.stages for b in stage if b.conv1.weight.requires_grad]
        resnet.freeze(len(resnet.stages) + 1)
        for block in blocks:
            flow = Flow(block.out_channels, options.LAYERS - 1, options.PENALTY > 0)
            named = nn.Sequential(OrderedDict(flow=flow))
            if block.shortcut is None:
                block.shortcut = named
            else:
                block.shortcut.activation = named

    def penalties(self, resnet: ResNet) -> dict[str, Tensor]:
        terms = [flow.expansion for flow in flows(resnet) if flow.expansion is not None]
        return {"loss_snf": self.options.PENALTY * torch.stack(terms).sum()} if terms else {}

    @torch.no_grad()
    def merge(self, resnet: ResNet) -> dict[str, Tensor]:
        """Fold the flows into the layers, which works since positive scales commute with ReLU.

        Walking a stage backwards, `scale` is what the merged block's output is multiplied by.
        """
        if self.options.LAYERS > 1:
            raise CannotMerge("Deep SNF's planar layers are not linear, so it cannot be merged.")
        state = super().merge(resnet)

        def rescale(layer: str, scale: Tensor, shift: Any = 0) -> None:
            state[f"{layer}.norm.weight"].mul_(scale)
            state[f"{layer}.norm.bias"].add_(shift).mul_(scale)

        for stage_name, stage in zip(resnet.stage_names, resnet.stages, strict=True):
            if not flows(stage):
                continue
            scale = torch.ones_like(flows(stage)[0].shift, dtype=torch.float64)
            for index, block in reversed(list(enumerate(stage))):
                name, (flow,) = f"{stage_name}.{index}", flows(block)
                rescale(f"{name}.conv{3 if hasattr(block, 'conv3') else 2}", scale, flow.shift)
                scale = scale * flow.log_scale.double().exp()
                if f"{name}.shortcut.weight" in state:
                    rescale(f"{name}.shortcut", scale)
                    break
                state[f"{name}.conv1.weight"].div_(scale[:, None, None])
            else:
                if "stem" in resnet.output_shape():
                    raise CannotMerge("Merging SNF rescales the stem, which is in OUT_FEATURES.")
                rescale("stem.conv1", scale)
        return state


def flows(module: nn.Module) -> list[Flow]:
    return [child for child in module.modules() if isinstance(child, Flow)]
