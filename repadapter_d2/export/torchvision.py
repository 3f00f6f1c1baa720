"""The merged ResNet alone, under the names that torchvision and timm use."""

import re
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from ..methods import build_method
from ..modeling.builders import find_resnet
from ..runs.merging import as_float32, model_metadata
from ..runs.verify_merge import check_features, float64_input, probe_image, require_finite
from ..utils.errors import UserError
from ..utils.files import save_to_bytes, write_atomically, write_json

RENAMES = [
    (r"^stem\.", ""),
    (r"^res(\d)", lambda match: f"layer{int(match[1]) - 1}"),
    (r"conv(\d)\.norm", r"bn\1"),
    (r"shortcut\.norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
]


@torch.no_grad()
def write_torchvision(model: Any, cfg: CfgNode, folder: Path) -> float:
    resnet, shape = find_resnet(model)[1], cfg.MODEL.RESNETS
    widths = (shape.STEM_OUT_CHANNELS, shape.RES2_OUT_CHANNELS)
    obstacles = {
        "puts its stride in the 1x1 convolution": shape.DEPTH >= 50 and shape.STRIDE_IN_1X1,
        "dilates res5": shape.RES5_DILATION != 1,
        "ends before res5": "res5" not in shape.OUT_FEATURES,
        "has other widths": widths != (64, 256 if shape.DEPTH >= 50 else 64),
    }
    if found := [text for text, holds in obstacles.items() if holds]:
        raise UserError(f"torchvision's ResNet cannot hold this backbone, which {found[0]}.")

    plain = ResNet(
        Bottleneck if shape.DEPTH >= 50 else BasicBlock,
        [len(stage) for stage in resnet.stages],
        groups=shape.NUM_GROUPS,
        width_per_group=shape.WIDTH_PER_GROUP,
    )
    plain.fc = nn.Identity()
    state = {renamed(key): value for key, value in build_method(cfg).merge(resnet).items()}
    require_finite(as_float32(state))
    plain.double().eval().load_state_dict(state)
    x = float64_input(model, probe_image())
    up_to_layer4 = nn.Sequential(*list(plain.children())[:-2])
    error = check_features({"res5": up_to_layer4(x)}, resnet, x)
    write_json(folder / "backbone.json", model_metadata(cfg))
    write_atomically(folder / "backbone.pth", save_to_bytes(plain.float().state_dict()))
    return error


def renamed(key: str) -> str:
    for pattern, replacement in RENAMES:
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key
