"""Load what fits of a detector's FPN and heads."""

import re
from collections import defaultdict

import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from ..utils.logs import logger
from .class_rows import match_classes
from .rescaling import EPS
from .weights import Weights

Layer = dict[str, Tensor]  # Such as {"weight": ..., "norm.bias": ...}.

_RESNET_KEY = r"backbone\.(bottom_up|stem|res\d)\.|roi_heads\.res5\."
_PLAIN = {"weight", "bias"}
_WITH_BATCH_NORM = {"weight", "norm.weight", "norm.bias", "norm.running_mean", "norm.running_var"}


@torch.no_grad()
def load_heads(model: nn.Module, weights: Weights, cfg: CfgNode) -> list[str]:
    """Load each layer whole or not at all; return the names of the parameters not loaded."""
    parameters = [name for name, _ in model.named_parameters() if not re.match(_RESNET_KEY, name)]
    if not weights.heads:
        return parameters
    state = model.state_dict()
    targets = _group_by_layer({key: state[key] for key in state if not re.match(_RESNET_KEY, key)})
    sources = _group_by_layer(weights.heads)
    rows = match_classes(weights, cfg)
    if rows.share_a_class and not rows.are_same:
        known = [
            name
            for name, index in zip(cfg.DATASETS.CLASSES, rows.source_indices, strict=False)
            if index is not None
        ]
        logger.info(
            f"Keeping the pretrained outputs of {len(known)} classes: {_shortened_list(known)}"
        )

    not_loaded: dict[str, list[str]] = defaultdict(list)
    for name, target in targets.items():
        source = _convert_bias_or_norm(sources.get(name, {}), target)
        if not source:
            not_loaded["not in the file"].append(name)
        elif source.keys() != target.keys():
            not_loaded["another kind of normalisation"].append(name)
        elif any(source[key].shape[1:] != target[key].shape[1:] for key in target):
            not_loaded["another shape"].append(name)
        elif (moved := rows.remap_layer(name, source, target)) is None:
            not_loaded["other classes"].append(name)
        elif any(moved[key].shape != target[key].shape for key in target):
            not_loaded["another shape"].append(name)
        else:
            # Not load_state_dict: FrozenBatchNorm2d resets the statistics that it is not given.
            for key, tensor in target.items():
                tensor.copy_(moved[key])

    for reason, names in not_loaded.items():
        logger.info(f"Starting afresh ({reason}): {_shortened_list(names)}")
    if unused := [name for name in sources if name not in targets]:
        logger.info(f"Left out, since this model has no such layers: {_shortened_list(unused)}")
    skipped = {name for names in not_loaded.values() for name in names}
    return [name for name in parameters if _split_key(name)[0] in skipped]


def _convert_bias_or_norm(source: Layer, target: Layer) -> Layer:
    """Turn a bias into a BatchNorm, or the reverse, keeping the function in evaluation mode."""
    if source.keys() == _PLAIN and target.keys() == _WITH_BATCH_NORM:
        ones = torch.ones_like(source["bias"])
        return {
            "weight": source["weight"],
            "norm.weight": ones,
            "norm.bias": source["bias"],
            "norm.running_mean": torch.zeros_like(ones),
            "norm.running_var": ones - EPS,
        }
    if source.keys() == _WITH_BATCH_NORM and target.keys() == _PLAIN:
        slope = source["norm.weight"] / (source["norm.running_var"].double() + EPS).sqrt()
        return {
            "weight": source["weight"] * slope.view(-1, 1, 1, 1),
            "bias": source["norm.bias"] - slope * source["norm.running_mean"],
        }
    return source


def _split_key(key: str) -> tuple[str, str]:
    """Return a key's layer and tensor, such as ("backbone.fpn_output2", "norm.bias")."""
    layer = re.sub(r"(\.norm)?\.\w+$", "", key)
    return layer, key[len(layer) + 1 :]


def _group_by_layer(tensors: dict[str, Tensor]) -> dict[str, Layer]:
    layers: dict[str, Layer] = {}
    for key, tensor in tensors.items():
        if not re.search(r"\.(cell_anchors\.\d+|num_batches_tracked)$", key):  # Not learned.
            layer, name = _split_key(key)
            layers.setdefault(layer, {})[name] = tensor
    return layers


def _shortened_list(names: list[str]) -> str:
    shown = ", ".join(names[:4])
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4} more"
