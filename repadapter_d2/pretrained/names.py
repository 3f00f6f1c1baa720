"""Recognise a ResNet's tensors in the four naming schemes, under any prefix."""

import re
from collections.abc import Callable
from typing import NamedTuple


class ResNetKey(NamedTuple):
    prefix: str  # What precedes the ResNet's own names; empty, or ending in a dot.
    scheme: str
    name: str  # Detectron2's name for the tensor.


def _rename_torchvision(stage: str | None, block: str | None, rest: str) -> str:
    rest = re.sub(r"^bn(\d)\.", r"conv\1.norm.", rest)
    rest = rest.replace("downsample.0.", "shortcut.").replace("downsample.1.", "shortcut.norm.")
    return f"stem.{rest}" if stage is None else f"res{int(stage) + 1}.{block}.{rest}"


def _rename_transformers(stage: str | None, block: str | None, rest: str) -> str:
    rest = re.sub(r"^layer\.(\d)", lambda match: f"conv{int(match[1]) + 1}", rest)
    rest = rest.replace("convolution.", "").replace("normalization.", "norm.")
    return f"stem.conv1.{rest}" if stage is None else f"res{int(stage) + 2}.{block}.{rest}"


_CAFFE2_LAYERS = {"1": "shortcut", "2a": "conv1", "2b": "conv2", "2c": "conv3"}
_CAFFE2_TENSORS = {
    "w": "weight",
    "bn_s": "norm.weight",
    "bn_gamma": "norm.weight",
    "bn_b": "norm.bias",
    "bn_beta": "norm.bias",
    "bn_rm": "norm.running_mean",
    "bn_running_mean": "norm.running_mean",
    "bn_riv": "norm.running_var",
    "bn_running_var": "norm.running_var",
}


def _rename_caffe2(stage: str | None, block: str | None, rest: str) -> str:
    if stage is None:
        return f"stem.conv1.{_CAFFE2_TENSORS.get(rest, rest)}"
    branch, tensor = rest.split("_", 1)
    return f"res{stage}.{block}.{_CAFFE2_LAYERS[branch]}.{_CAFFE2_TENSORS.get(tensor, tensor)}"


def _rename_detectron2(stage: str | None, block: str | None, rest: str) -> str:
    return f"stem.{rest}" if stage is None else f"res{stage}.{block}.{rest}"


# Each scheme: a block's pattern (stage, block, rest), the stem's (rest), and the translation.
# `rest` takes unknown tensors too, so that a variant such as SE-ResNet is refused, not truncated.
# Caffe2's solver state and convolution biases are left out, as Detectron2 leaves them out.
_CAFFE2_TENSOR = r"(?!b$)(?!.*_momentum$)\w+"
_SCHEMES: dict[str, tuple[str, str, Callable[..., str]]] = {
    "Detectron2": (r"res([2-5])\.(\d+)\.(.+)", r"stem\.(conv\d\..+)", _rename_detectron2),
    "torchvision": (r"layer([1-4])\.(\d+)\.(.+)", r"((?:conv|bn)\d\..+)", _rename_torchvision),
    "Transformers": (
        r"encoder\.stages\.([0-3])\.layers\.(\d+)\.(.+)",
        r"embedder\.embedder\.(.+)",
        _rename_transformers,
    ),
    "Caffe2": (
        rf"res([2-5])_(\d+)_branch((?:1|2[abc])_{_CAFFE2_TENSOR})",
        rf"(?:res_)?conv1_({_CAFFE2_TENSOR})",
        _rename_caffe2,
    ),
}
# The shortest prefix wins, so `layer1.0.conv1.weight` is not a stem under `layer1.0.`.
_PREFIX = r"(|.*?\.)"


def parse_key(key: str) -> ResNetKey | None:
    """Return where `key` sits in a ResNet, or None if it is not part of one."""
    parses = []
    for scheme, (block, stem, translate) in _SCHEMES.items():
        if match := re.fullmatch(f"{_PREFIX}(?:{block}|{stem})", key):
            prefix, stage, index, in_block, in_stem = match.groups()
            parses.append(ResNetKey(prefix, scheme, translate(stage, index, in_block or in_stem)))
    return min(parses, key=lambda parse: len(parse.prefix), default=None)
