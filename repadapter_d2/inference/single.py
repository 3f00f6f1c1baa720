"""Detect the objects in one image."""

from pathlib import Path

import numpy as np
from detectron2.structures import Instances
from PIL import Image

from ..config import derived
from ..data.depth import to_8_bits
from ..data.images import pixels_of, read_rgb
from ..engine.calibration import calibrated
from ..engine.isolation import isolated
from ..errors import UserError
from ..evaluation.spotting import Spotter
from ..plan.ranges import check_ranges
from ..runs.opening import Stored

Picture = str | Path | np.ndarray | Image.Image


class Predictor:
    """Detects with a run folder, a merged/ folder or a checkpoint, on CUDA if there is any.

    `tile` is a tile's side in the image's own pixels, or 0 for none. By default it is the run's.
    """

    def __init__(
        self, source: str | Path, device: str | None = None, tile: int | None = None
    ) -> None:
        with isolated():
            checkpoint = calibrated(Stored(source, deployed=True).model(), device)
            self.model, cfg = checkpoint.detector(device)
        if tile is not None:
            check_ranges(cfg := derived(cfg, {"INPUT.TILE": tile}))
        self.classes: list[str] = cfg.DATASETS.CLASSES
        #: The score from which a detection is worth showing. Calls also return those below it.
        self.threshold: float = cfg.TEST.THRESHOLD or 0.5
        self.spot, self.pixel_range = Spotter(self.model, cfg), cfg.INPUT.PIXEL_RANGE

    def __call__(self, image: Picture) -> Instances:
        """Detections in the image's own pixels. On tiles, the masks stay `BoxMasks`."""
        found = self.spot(self.read(image))
        if found.has("pred_masks") and not self.spot.tile:
            found.pred_masks = found.pred_masks.dense()
        return found

    def read(self, image: Picture) -> np.ndarray:
        if isinstance(image, str | Path):
            return read_rgb(image, self.pixel_range)
        pixels = pixels_of(image) if isinstance(image, Image.Image) else np.asarray(image)
        # An array of floats could be in any range, so only a model that has one takes it.
        is_known = pixels.dtype.kind == "u" or self.pixel_range or isinstance(image, Image.Image)
        if not (is_known and pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))):
            raise UserError(
                f"An array must be (H, W, 3) RGB or (H, W), uint8 or uint16, not {pixels.shape} "
                f"{pixels.dtype}."
            )
        return to_8_bits(pixels, self.pixel_range)
