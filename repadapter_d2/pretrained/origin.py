"""Find out how a file's network was trained: its preprocessing and its classes."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..config.defaults import PREPROCESSING_KEYS
from ..config.nodes import flatten
from ..utils.errors import UserError
from .hub import find_hub_configs
from .search import Candidate

#: The version of the metadata in which this package's exports give their preprocessing and classes.
RECORD_FORMAT = 1
#: A stem filter's output std over its norm is about 1 for normalised pixels, and 58 times that
#: for pixels that were not divided by their std.
MAX_NORMALISED_INPUT_SCALE = 10


@dataclass(frozen=True)
class Preprocessing:
    format: str
    #: On a scale of 0 to 255, in the channel order of `format`.
    mean: list[float]
    std: list[float]
    stride_in_1x1: bool

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std) or not all(value > 0 for value in self.std):
            raise ValueError(f"mean {self.mean} and std {self.std} do not fit together")

    def with_reversed_channels(self) -> "Preprocessing":
        return replace(self, format=self.format[::-1], mean=self.mean[::-1], std=self.std[::-1])


TORCHVISION = Preprocessing("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)
MSRA = Preprocessing("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)
_SWAV = replace(TORCHVISION, std=[58.14, *TORCHVISION.std[1:]])  # Its red is 0.228, not 0.229.


def preprocessing_settings(config: dict) -> dict[str, Any]:
    """Return the preprocessing that a Detectron2 config sets, by `Preprocessing`'s field names."""
    values = dict(flatten(config))
    return {
        field: values[key]
        for field, key in PREPROCESSING_KEYS.items()
        if values.get(key) is not None
    }


def read_origin(
    content: Any, path: Path, resnet: Candidate, keys: Collection[str]
) -> tuple[Preprocessing | None, list[str]]:
    """Return the weights' preprocessing, or None if nothing shows it, and their class names.

    This package's metadata comes first, then a config beside the file, then the file's layout.
    """
    top_level = content if isinstance(content, dict) else {}
    if "repadapter" in top_level:
        with _report_errors_in(path):
            return _from_record(top_level["repadapter"])
    record_file = path.with_name("backbone.json")
    if path.name == "backbone.pth" and record_file.is_file():  # From `export --format torchvision`.
        with _report_errors_in(record_file):
            return _from_record(json.loads(record_file.read_bytes()))
    config_file = path.with_name("config.yaml")
    if resnet.detector_prefix is not None and config_file.is_file():
        with _report_errors_in(config_file):
            config = CfgNode.load_yaml_with_base(str(config_file), allow_unsafe=False)
            if "MODEL" in config:  # Otherwise it is some other program's.
                return _from_detector_config(config)
    preprocessing = _from_layout(top_level, resnet, keys)
    if resnet.scheme in ("torchvision", "Transformers"):
        preprocessing = _apply_hub_configs(preprocessing, find_hub_configs(path))
    return preprocessing, []


@contextmanager
def _report_errors_in(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot use the model description in {path}: {error}") from error


def _from_record(record: dict) -> tuple[Preprocessing, list[str]]:
    """Return the preprocessing and the classes in the metadata of this package's exports."""
    if record["format"] != RECORD_FORMAT:
        raise ValueError(f"its format {record['format']} needs a newer repadapter_d2")
    values = {field: record["preprocessing"][field] for field in PREPROCESSING_KEYS}
    return Preprocessing(**values), list(record["classes"])


def _from_detector_config(config: dict) -> tuple[Preprocessing, list[str]]:
    """Return the preprocessing and the classes in a Detectron2 config."""
    if config["MODEL"].get("RESNETS", {}).get("NORM") in ("GN", "LN"):
        raise ValueError("its ResNet does not use BatchNorm")
    classes = list(config.get("DATASETS", {}).get("CLASSES", []))
    return replace(MSRA, **preprocessing_settings(config)), classes


def _apply_hub_configs(
    preprocessing: Preprocessing | None, paths: list[Path]
) -> Preprocessing | None:
    """Return the layout's preprocessing, with whatever timm's or Transformers' files change."""
    changes: dict[str, Any] = {}
    for path in paths:
        with _report_errors_in(path):
            config = json.loads(path.read_bytes())
            # These variants have a plain ResNet's tensors, but compute something else.
            is_antialiased = re.match(r"resnet(blur|aa)", config.get("architecture", ""))
            is_transformers = config.get("model_type") == "resnet"
            if is_antialiased or (is_transformers and config.get("hidden_act", "relu") != "relu"):
                raise ValueError("anti-aliasing and activations other than ReLU are not supported")
            if config.get("downsample_in_bottleneck"):
                changes["stride_in_1x1"] = True
            for field in ("mean", "std"):
                values = config.get("pretrained_cfg", {}).get(field) or config.get(f"image_{field}")
                if values:
                    changes[field] = [round(255 * value, 6) for value in values]
            if preprocessing or "std" in changes:
                preprocessing = replace(preprocessing or TORCHVISION, **changes)
    return preprocessing


def _from_layout(top_level: dict, resnet: Candidate, keys: Collection[str]) -> Preprocessing | None:
    """Return the preprocessing that all files of this layout have, or None if they differ."""
    author = top_level.get("__author__")
    if resnet.detector_prefix is not None:
        # The zoo's other detectors are its ResNeXts and some of those with a normalised FPN.
        has_fpn_norm = any(re.search(r"\bfpn_\w+\.norm\.", key) for key in keys)
        is_standard = not has_fpn_norm and not _is_resnext(resnet)
        return MSRA if author == "Detectron2 Model Zoo" and is_standard else None
    if resnet.scheme == "Caffe2":
        # Detectron's ResNeXts differ from MSRA's ResNets, and from each other in their std.
        return None if _is_resnext(resnet) else MSRA
    if resnet.scheme == "Detectron2":
        # The converters from torchvision's names all leave one of these marks.
        is_converted = "matching_heuristics" in top_level or author is not None
        if not is_converted or author == "Caffe2":
            return None
    if _may_be_from_caffe(resnet):
        return None
    return _SWAV if f"{resnet.prefix}prototypes.weight" in keys else TORCHVISION


def _is_resnext(resnet: Candidate) -> bool:
    kernel = resnet.tensors.get("res2.0.conv2.weight")
    return kernel is not None and kernel.shape[:1] != kernel.shape[1:2]


def _may_be_from_caffe(resnet: Candidate) -> bool:
    """Return whether the stem looks like renamed Caffe weights, such as MMDetection publishes.

    Their statistics are either folded away, or those of pixels that were not divided by the std.
    """
    names = ("weight", "norm.weight", "norm.running_mean", "norm.running_var")
    if not all(f"stem.conv1.{name}" in resnet.tensors for name in names):
        return False
    kernel, scale, mean, variance = (resnet.tensors[f"stem.conv1.{name}"] for name in names)
    if kernel.dim() != 4 or variance.shape != kernel.shape[:1]:
        return False  # `check_backbone` refuses it.
    if not mean.any() and (variance - 1).abs().max() < 1e-4:
        return bool((scale != 1).any())  # With scales of 1 it is only untrained.
    input_scale = variance.sqrt() / kernel.flatten(1).norm(dim=1)
    return bool(input_scale.nanmedian() > MAX_NORMALISED_INPUT_SCALE)
