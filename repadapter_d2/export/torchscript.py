"""A TorchScript file, which runs with torch and torchvision alone."""

import io
import json
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode

from ..runs.verify_merge import probe_image
from ..utils.files import write_atomically, write_json
from .traceable import description, tensor_detector
from .verify import check_detections


@torch.no_grad()
def write_torchscript(model: Any, cfg: CfgNode, folder: Path) -> float:
    wrapper, buffer = tensor_detector(model, cfg), io.BytesIO()
    wrapper.to(model.device)
    traced = torch.jit.trace(wrapper, probe_image().to(model.device).float(), check_trace=False)
    torch.jit.save(traced, buffer, {"model.json": json.dumps(description(cfg))})
    loaded = torch.jit.load(io.BytesIO(buffer.getvalue()))
    loaded.threshold.zero_()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        error = check_detections(wrapper.model, lambda x: (x, loaded(x)))
    write_json(folder / "model.json", description(cfg))
    write_atomically(folder / "model.ts", buffer.getbuffer())
    return error
