"""Write merged/: a detector that stock Detectron2 builds and loads without this package."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from ..data.splitting import ImageSplit
from ..utils.files import save_to_bytes, write_atomically, write_json
from .merging import as_float32, model_metadata, stock_settings
from .split import encode_split
from .verify_merge import build_verified_stock_model, copy_with_stock_resnet


def write_merged(
    model: Any,
    cfg: CfgNode,
    folder: Path,
    lazy_config: bool = False,
    split: ImageSplit | None = None,
) -> float:
    """Merge a model, verify the result and write it. Return the relative error of its features.

    With `lazy_config`, `cfg` does not describe the model's layers, so no config.yaml is written.
    """
    stock = copy_with_stock_resnet(model) if lazy_config else None
    stock, error = build_verified_stock_model(model, cfg, stock)
    state = {
        key: value for key, value in stock.state_dict().items() if "num_batches_tracked" not in key
    }
    metadata = model_metadata(cfg)
    if split is not None:
        metadata["split"] = encode_split(split)
    weights = save_to_bytes({"model": as_float32(state), "repadapter": metadata})
    write_merged_files(folder, cfg, weights, lazy_config)
    return error


def write_merged_files(
    folder: Path, cfg: CfgNode, weights: bytes | memoryview, lazy_config: bool = False
) -> None:
    """Write `weights` as model.pth, with config.yaml and classes.json."""
    config = yaml.safe_dump(stock_settings(cfg), default_flow_style=None)
    # A new folder appears whole. In an existing one, the weights change in one rename.
    target = folder if folder.exists() else folder.with_name(f".{folder.name}.partial")
    try:
        if not lazy_config:
            write_atomically(target / "config.yaml", config)
        write_json(target / "classes.json", cfg.DATASETS.CLASSES)
        write_atomically(target / "model.pth", weights)
        if target != folder:
            target.rename(folder)
    finally:
        if target != folder:
            shutil.rmtree(target, ignore_errors=True)
