"""A TorchScript file, which runs with torch and torchvision alone."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from torch import Tensor

from ..files import write_atomically, write_json
from .traceable import description, tensor_detector
from .verify import compare


@torch.no_grad()
def write_torchscript(model: Any, cfg: CfgNode, image: Tensor, folder: Path) -> float:
    wrapper, buffer = tensor_detector(model, cfg, image), io.BytesIO()
    wrapper.to(model.device)
    traced = torch.jit.trace(wrapper, image.to(model.device).float(), check_trace=False)
    torch.jit.save(traced, buffer, {"model.json": json.dumps(description(cfg))})
    loaded = torch.jit.load(io.BytesIO(buffer.getvalue()))
    loaded.threshold.zero_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = compare(wrapper.model, lambda x: (x, loaded(x)), image)
    write_json(folder / "model.json", description(cfg))
    write_atomically(folder / "model.ts", buffer.getbuffer())
    return error
