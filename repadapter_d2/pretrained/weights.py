"""Pick the backbone and the heads that a new model can start from out of a weights file."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..modeling.merged_state_dict import UNMERGED_SUFFIX
from ..utils.errors import UserError
from .origin import Preprocessing, read_origin
from .rescaling import EPS
from .search import Candidate, choose_resnet, find_tensors

#: Matches the keys of a Detectron2 detector that are outside its ResNet.
_HEAD_KEY = r"backbone\.(fpn_|top_block\.)|proposal_generator\.|roi_heads\.(?!res5\.)|\w*head\."


@dataclass
class Weights:
    #: Under the names of Detectron2's plain ResNet.
    backbone: dict[str, Tensor]
    #: A Detectron2 detector's other tensors, under their keys in the model.
    heads: dict[str, Tensor]
    #: None if nothing in or beside the file shows it.
    preprocessing: Preprocessing | None
    #: Empty if unknown.
    classes: list[str]
    description: str
    path: Path


def find_weights(content: Any, path: str | Path, cfg: CfgNode) -> Weights:
    """Pick the ResNet, and a detector's heads, out of what `read_file(path)` returned."""
    path = Path(path)
    tensors = dict(find_tensors(content))
    resnet = _without_adapters(choose_resnet(tensors, path, cfg.MODEL.WEIGHTS_KEY), path)
    heads = _detector_heads(tensors, resnet)
    for name, tensor in (resnet.tensors | heads).items():
        if not tensor.isfinite().all() or (name.endswith("running_var") and (tensor < 0).any()):
            raise UserError(f"{path} is damaged: {name} holds NaN, infinity or an invalid value.")
    preprocessing, classes = read_origin(content, path, resnet, tensors)
    # GroupNorm has the same keys as folded BN, except in Caffe2's names. Of detectors,
    # `read_origin` knows the preprocessing only for those that have BN.
    is_known_detector = resnet.detector_prefix is not None and preprocessing is not None
    backbone = _with_statistics(resnet, path, resnet.scheme == "Caffe2" or is_known_detector)

    parts = architecture(backbone)
    if heads:
        parts += " and detector heads"
    names = f"{resnet.scheme} names"
    if resnet.prefix:
        names += f" under {resnet.label}"
    return Weights(backbone, heads, preprocessing, classes, f"{parts} from {path} ({names})", path)


def architecture(backbone: dict[str, Tensor]) -> str:
    """Return a name such as "ResNet-50", or a description if the ResNet lacks a stage."""
    blocks = {tuple(name.split(".")[:2]) for name in backbone if name.startswith("res")}
    counts = [sum(stage == f"res{index}" for stage, _ in blocks) for index in range(2, 6)]
    if not all(counts):
        return f"a ResNet with {counts} blocks in res2 to res5"
    layers_per_block = 3 if any(".conv3." in name for name in backbone) else 2
    return f"ResNet-{len(blocks) * layers_per_block + 2}"  # With the stem and the classifier.


def depth(backbone: dict[str, Tensor]) -> int | None:
    """Return MODEL.RESNETS.DEPTH for these tensors, or None if Detectron2 has no such depth."""
    match = re.fullmatch(r"ResNet-(18|34|50|101|152)", architecture(backbone))
    return int(match[1]) if match else None


def _without_adapters(resnet: Candidate, path: Path) -> Candidate:
    """Keep only the merged tensors of an adapted ResNet. Refuse one that was saved unmerged."""
    merged = {
        name: tensor
        for name, tensor in resnet.tensors.items()
        if name + UNMERGED_SUFFIX in resnet.tensors
    }
    if merged:
        return replace(resnet, tensors=merged)
    for name in resnet.tensors:
        if re.search(r"\.(tuned|lora|flow)\.", f"{name}."):
            raise UserError(
                f"{path} holds adapter tensors such as {name}, which would be lost. "
                "Start from merged weights instead: `repadapter export` writes them."
            )
    return resnet


def _detector_heads(tensors: dict[str, Tensor], resnet: Candidate) -> dict[str, Tensor]:
    if (root := resnet.detector_prefix) is None:
        return {}
    return {
        name: tensor
        for key, tensor in tensors.items()
        if key.startswith(root) and re.match(_HEAD_KEY, name := key.removeprefix(root))
    }


def _with_statistics(resnet: Candidate, path: Path, has_batch_norm: bool) -> dict[str, Tensor]:
    """Return the ResNet's tensors, with identity statistics if the file has folded them away."""
    tensors = dict(resnet.tensors)
    scales = [name for name in tensors if name.endswith(".norm.weight")]
    if not scales or any(".running_" in name for name in tensors):
        return tensors
    if not has_batch_norm:
        raise UserError(
            f"{path} has no BatchNorm statistics, and a GroupNorm ResNet cannot be used. If it is "
            "a Detectron2 detector with folded BatchNorm, put its config.yaml beside it."
        )
    for name in scales:
        norm = name.removesuffix("weight")
        tensors[norm + "running_mean"] = torch.zeros_like(tensors[name])
        tensors[norm + "running_var"] = torch.full_like(tensors[name], 1 - EPS)
    return tensors
