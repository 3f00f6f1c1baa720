"""Work out how a file's network was trained: its preprocessing and its classes."""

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
from .search import Candidate

#: Of the record in which this package's exports give their preprocessing and classes.
RECORD_FORMAT = 1


@dataclass(frozen=True)
class Preprocessing:
    format: str
    mean: list[float]  # On a scale of 0 to 255, in the order of `format`.
    std: list[float]
    stride_in_1x1: bool
    assumed: bool = False  # Nothing in or beside the file says so.

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std) or not all(value > 0 for value in self.std):
            raise ValueError(f"mean {self.mean} and std {self.std} do not fit together")

    def mirrored(self) -> "Preprocessing":
        """The same in the opposite channel order."""
        return replace(self, format=self.format[::-1], mean=self.mean[::-1], std=self.std[::-1])


TORCHVISION = Preprocessing("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)
MSRA = Preprocessing("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)
_UNKNOWN = replace(MSRA, assumed=True)
_SWAV = replace(TORCHVISION, std=[58.14, *TORCHVISION.std[1:]])  # Its red is 0.228, not 0.229.


def preprocessing_settings(config: dict) -> dict[str, Any]:
    """What a Detectron2 config sets, by Preprocessing's field names."""
    given = dict(flatten(config))
    return {
        field: given[key] for field, key in PREPROCESSING_KEYS.items() if given.get(key) is not None
    }


def read_origin(
    content: Any, path: Path, found: Candidate, keys: Collection[str]
) -> tuple[Preprocessing, list[str]]:
    """From our own record, else from the config beside the file, else from the layout."""
    top = content if isinstance(content, dict) else {}
    if "repadapter" in top:
        with _interpreting(path):
            return _from_record(top["repadapter"])
    if found.detector_prefix is not None:
        config = path.with_name("config.yaml")
        with _interpreting(config):
            return _from_detector_config(config) if config.is_file() else (_UNKNOWN, [])
    if found.scheme == "Caffe2":
        # Detectron's ResNeXts differ from MSRA's ResNets, and from each other in their std.
        grouped = found.tensors.get("res2.0.conv2.weight")
        if grouped is not None and grouped.shape[:1] != grouped.shape[1:2]:
            return replace(_UNKNOWN, stride_in_1x1=False), []
        return MSRA, []
    if found.scheme == "Detectron2":
        # The converters from torchvision's names all leave one of these marks.
        converted = "matching_heuristics" in top or "__author__" in top
        return TORCHVISION if converted and top.get("__author__") != "Caffe2" else _UNKNOWN, []
    if f"{found.prefix}prototypes.weight" in keys:
        return _SWAV, []
    return _from_hub_configs(path.parent), []


@contextmanager
def _interpreting(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, TypeError, KeyError, AttributeError, yaml.YAMLError) as error:
        raise UserError(f"Cannot use the model description in {path}: {error}") from error


def _from_record(record: dict) -> tuple[Preprocessing, list[str]]:
    if record["format"] != RECORD_FORMAT:
        raise ValueError(f"its format {record['format']} needs a newer repadapter_d2")
    values = {field: record["preprocessing"][field] for field in PREPROCESSING_KEYS}
    return Preprocessing(**values), list(record["classes"])


def _from_detector_config(path: Path) -> tuple[Preprocessing, list[str]]:
    config = CfgNode.load_yaml_with_base(str(path), allow_unsafe=False)
    if "MODEL" not in config:  # Some other program's.
        return _UNKNOWN, []
    if config["MODEL"].get("RESNETS", {}).get("NORM") in ("GN", "LN"):
        raise ValueError("its ResNet does not use BatchNorm")
    return replace(MSRA, **preprocessing_settings(config)), list(
        config.get("DATASETS", {}).get("CLASSES", [])
    )


def _from_hub_configs(folder: Path) -> Preprocessing:
    """torchvision's convention, unless timm's or Transformers' files in `folder` say otherwise."""
    result = TORCHVISION
    for path in (folder / "config.json", folder / "preprocessor_config.json"):
        if not path.is_file():
            continue
        with _interpreting(path):
            config = json.loads(path.read_text())
            # These variants have a plain ResNet's tensors, but compute something else.
            if re.match(r"resnet(blur|aa)", config.get("architecture", "")) or (
                config.get("model_type") == "resnet" and config.get("hidden_act", "relu") != "relu"
            ):
                raise ValueError("anti-aliasing and activations other than ReLU are not supported")
            if config.get("downsample_in_bottleneck"):
                result = replace(result, stride_in_1x1=True)
            for field in ("mean", "std"):
                values = config.get("pretrained_cfg", {}).get(field) or config.get(f"image_{field}")
                if values:
                    scaled: dict[str, Any] = {field: [round(255 * value, 6) for value in values]}
                    result = replace(result, **scaled)
    return result
