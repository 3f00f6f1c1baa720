"""What a weights file offers a new model."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..modeling.merged_state_dict import UNMERGED_SUFFIX
from ..utils.errors import UserError
from ..utils.logs import logger
from .origin import Preprocessing, read_origin
from .rescaling import EPS
from .search import Candidate, choose_trunk, flatten

_HEAD = r"backbone\.(fpn_|top_block\.)|proposal_generator\.|roi_heads\.(?!res5\.)|\w*head\."


@dataclass
class Weights:
    backbone: dict[str, Tensor]  # In the names of Detectron2's plain ResNet.
    heads: dict[str, Tensor]  # A Detectron2 detector's other tensors, under their model keys.
    preprocessing: Preprocessing
    classes: list[str]  # Empty if unknown.
    description: str
    path: Path


def find_weights(content: Any, path: str | Path, cfg: CfgNode) -> Weights:
    """Pick the ResNet, and a detector's heads, out of what `read_file(path)` returned."""
    path = Path(path)
    tensors = dict(flatten(content))
    found = choose_trunk(tensors, path, cfg.MODEL.WEIGHTS_KEY)
    merged = {
        name: tensor
        for name, tensor in found.tensors.items()
        if name + UNMERGED_SUFFIX in found.tensors
    }
    if merged:  # An adapted ResNet that another trainer saved.
        found = replace(found, tensors=merged)
    for name in found.tensors:
        if re.search(r"\.(tuned|lora|flow)\.", f"{name}."):
            raise UserError(
                f"{path} holds adapter tensors such as {name}, which would be lost. "
                "Start from merged weights instead: `repadapter export` writes them."
            )
    heads = _detector_heads(tensors, found)
    trunk = _with_statistics(found, path)
    for name, tensor in (trunk | heads).items():
        if not tensor.isfinite().all() or (name.endswith("running_var") and (tensor < 0).any()):
            raise UserError(f"{path} is damaged: {name} holds NaN, infinity or an invalid value.")
    preprocessing, classes = read_origin(content, path, found, tensors)
    description = (
        f"{architecture(trunk)}{' and detector heads' if heads else ''} from {path} "
        f"({found.scheme} names{f' under {found.label}' if found.prefix else ''})"
    )
    return Weights(trunk, heads, preprocessing, classes, description, path)


def architecture(trunk: dict[str, Tensor]) -> str:
    """Such as "ResNet-50": the depth counts each block's convolutions, the stem and the top."""
    blocks = {tuple(name.split(".")[:2]) for name in trunk if name.startswith("res")}
    counts = [sum(stage == f"res{index}" for stage, _ in blocks) for index in range(2, 6)]
    if not all(counts):
        return f"a ResNet with {counts} blocks in res2 to res5"
    return f"ResNet-{len(blocks) * (3 if any('.conv3.' in name for name in trunk) else 2) + 2}"


def depth(trunk: dict[str, Tensor]) -> int | None:
    match = re.fullmatch(r"ResNet-(18|34|50|101|152)", architecture(trunk))
    return int(match[1]) if match else None


def _detector_heads(tensors: dict[str, Tensor], found: Candidate) -> dict[str, Tensor]:
    if (root := found.detector_prefix) is None:
        return {}
    return {
        name: tensor
        for key, tensor in tensors.items()
        if key.startswith(root) and re.match(_HEAD, name := key.removeprefix(root))
    }


def _with_statistics(found: Candidate, path: Path) -> dict[str, Tensor]:
    """The trunk, with identity statistics if the file has none because they are folded."""
    trunk = dict(found.tensors)
    has_statistics = any(".running_" in name for name in trunk)
    scales = [name for name in trunk if name.endswith(".norm.weight")]
    if has_statistics or not scales:
        return trunk
    # GroupNorm leaves the same keys as folding does, so only the scheme can tell them apart.
    if found.scheme not in ("Caffe2", "Detectron2"):
        raise UserError(f"{path} has no BatchNorm statistics. A GroupNorm ResNet cannot be used.")
    if found.scheme == "Detectron2":
        logger.warning(f"{path} has no statistics: assuming folded BatchNorm, not GroupNorm.")
    for name in scales:
        norm = name.removesuffix("weight")
        trunk[norm + "running_mean"] = torch.zeros_like(trunk[name])
        trunk[norm + "running_var"] = torch.full_like(trunk[name], 1 - EPS)
    return trunk
