"""Read, set and copy a `CfgNode` by dotted key names, such as "SOLVER.BASE_LR"."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from detectron2.config import CfgNode


def flatten(node: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a config or nested dict, with its value."""
    for key, value in node.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def get_key(cfg: CfgNode, key: str) -> Any:
    for part in key.split("."):
        cfg = cfg[part]
    return cfg


def set_key(cfg: CfgNode, key: str, value: Any) -> None:
    """Set a dotted key, and create its parent nodes if needed."""
    *parents, leaf = key.split(".")
    for parent in parents:
        cfg = cfg.setdefault(parent, CfgNode())
    cfg[leaf] = value


def with_overrides(cfg: CfgNode, overrides: Mapping[str, Any]) -> CfgNode:
    """Return a frozen copy of `cfg` with some keys changed."""
    cfg = cfg.clone()
    for key, value in overrides.items():
        set_key(cfg, key, value)
    cfg.freeze()
    return cfg


def mutable_copy(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.defrost()
    return cfg


def as_builtins(cfg: CfgNode) -> dict[str, Any]:
    """Return the config as nested dicts and lists, which load without running code."""
    return json.loads(json.dumps(cfg))


def num_classes_key(cfg: CfgNode) -> str:
    """Return the key that holds the number of classes for this kind of detector."""
    if cfg.MODEL.META_ARCHITECTURE == "RetinaNet":
        return "MODEL.RETINANET.NUM_CLASSES"
    return "MODEL.ROI_HEADS.NUM_CLASSES"


def class_count(cfg: CfgNode) -> int:
    return get_key(cfg, num_classes_key(cfg))
