"""Export the merged ResNet alone, under the names that torchvision and timm use."""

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
from ..runs.model_folder import Content, json_text, write_model_folder
from ..runs.verify_merge import check_features, float64_input, probe_image, require_finite
from ..utils.errors import UserError
from ..utils.files import save_to_bytes

#: From Detectron2's keys to torchvision's, applied in order.
RENAMES = [
    (r"^stem\.", ""),
    (r"^res(\d)", lambda match: f"layer{int(match[1]) - 1}"),
    (r"conv(\d)\.norm", r"bn\1"),
    (r"shortcut\.norm", "downsample.1"),
    (r"shortcut", "downsample.0"),
]


@torch.no_grad()
def write_torchvision(model: Any, cfg: CfgNode, folder: Path) -> float:
    """Merge, verify and write the ResNet. Return the relative error of its last feature map."""
    resnet, settings = find_resnet(model)[1], cfg.MODEL.RESNETS
    check_torchvision_layout(settings)
    exported = ResNet(
        Bottleneck if settings.DEPTH >= 50 else BasicBlock,
        [len(stage) for stage in resnet.stages],
        groups=settings.NUM_GROUPS,
        width_per_group=settings.WIDTH_PER_GROUP,
    )
    exported.fc = nn.Identity()
    merged = build_method(cfg).merge(resnet)
    state = {torchvision_key(key): value for key, value in merged.items()}
    require_finite(as_float32(state))
    exported.double().eval().load_state_dict(state)

    x = float64_input(model, probe_image())
    up_to_layer4 = nn.Sequential(*list(exported.children())[:-2])
    error = check_features({"res5": up_to_layer4(x)}, resnet, x)
    files: dict[str, Content] = {
        "backbone.pth": save_to_bytes(exported.float().state_dict()),
        "backbone.json": json_text(model_metadata(cfg)),
    }
    write_model_folder(folder, files)
    return error


def check_torchvision_layout(settings: CfgNode) -> None:
    """Refuse MODEL.RESNETS settings that torchvision's ResNet does not have."""
    is_bottleneck = settings.DEPTH >= 50
    widths = (settings.STEM_OUT_CHANNELS, settings.RES2_OUT_CHANNELS)
    differences = {
        "puts its stride in the 1x1 convolution": is_bottleneck and settings.STRIDE_IN_1X1,
        "dilates res5": settings.RES5_DILATION != 1,
        "ends before res5": "res5" not in settings.OUT_FEATURES,
        "has other widths": widths != (64, 256 if is_bottleneck else 64),
    }
    for difference, applies in differences.items():
        if applies:
            raise UserError(
                f"torchvision's ResNet cannot hold this backbone, which {difference}. "
                "Export it with --format detectron2."
            )


def torchvision_key(key: str) -> str:
    """Return torchvision's name for a tensor of Detectron2's ResNet."""
    for pattern, replacement in RENAMES:
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key
