"""Detect the objects in one image."""

from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Instances
from PIL import Image

from ..data.images import as_rgb, read_rgb
from ..data.mapper import Mapper
from ..engine.calibration import calibrated
from ..engine.isolation import isolated
from ..errors import UserError
from ..runs.opening import Stored

Picture = str | Path | np.ndarray | Image.Image


class Predictor:
    """Detects with a run folder, a merged/ folder or a checkpoint, on CUDA if there is any."""

    def __init__(self, source: str | Path, device: str | None = None) -> None:
        with isolated():
            checkpoint = calibrated(Stored(source, deployed=True).model(), device)
            self.model, cfg = checkpoint.detector(device)
        self.classes: list[str] = cfg.DATASETS.CLASSES
        self._mapper = Mapper(cfg, False)

    @torch.no_grad()
    def __call__(self, image: Picture) -> Instances:
        """Detections in the image's own pixels. An array is (H, W, 3) uint8 RGB."""
        if isinstance(image, Image.Image):
            image = as_rgb(image)
        pixels = image if isinstance(image, np.ndarray) else read_rgb(image)
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise UserError(f"An array must be (H, W, 3) uint8, not {pixels.shape} {pixels.dtype}.")
        return self.model([self._mapper.from_pixels(pixels, {})])[0]["instances"].to("cpu")
