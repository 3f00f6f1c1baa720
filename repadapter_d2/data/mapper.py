"""From a dataset record to the model's input."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode, configurable
from detectron2.data import DatasetMapper, detection_utils
from detectron2.data import transforms as T
from detectron2.structures import Instances
from detectron2.utils.file_io import PathManager
from PIL import Image

from ..config.nodes import with_overrides
from .augmentation import Reshaping, with_our_keys
from .cropped_masks import CroppedBitMasks
from .crops import Crops
from .images import read_rgb
from .samples import Record, non_crowd_annotations


class Mapper(DatasetMapper):
    """Detectron2's mapper on our image reader. `extra` augmentations follow the config's."""

    @configurable
    def __init__(self, *, tile: int, pixel_range: Sequence[float], **stock: Any) -> None:
        super().__init__(**stock)
        self.pixel_range = pixel_range
        self.crops = Crops(tile, pixel_range) if tile and self.is_train else None

    @classmethod
    def from_config(
        cls, cfg: CfgNode, is_train: bool = True, extra: Sequence[T.Augmentation] = ()
    ) -> dict[str, Any]:
        # The stock method asks the training set how keypoints flip, even for inference.
        stock = cfg if is_train else with_overrides(cfg, {"MODEL.KEYPOINT_ON": False})
        settings = super().from_config(stock, is_train)
        if is_train:
            settings["augmentations"] = with_our_keys(settings["augmentations"], cfg.INPUT)
        else:  # With one size to choose from, it draws no random number.
            sizes = (cfg.INPUT.MIN_SIZE_TEST,), cfg.INPUT.MAX_SIZE_TEST
            settings["augmentations"] = [T.ResizeShortestEdge(*sizes, "choice")]
        settings["augmentations"] += extra
        return {**settings, "tile": cfg.INPUT.TILE, "pixel_range": cfg.INPUT.PIXEL_RANGE}

    def __call__(self, record: Record) -> Record:
        if self.crops:
            pixels, record = self.crops(PathManager.get_local_path(record["file_name"]), record)
        else:
            pixels = self.read(record)
        return self.from_pixels(pixels, dict(record))

    def batch(self, records: list[Record]) -> list[Record]:
        for each in self.augmentations.augs:
            if isinstance(each, Reshaping):
                each.shared = np.random.rand()
        return [self(record) for record in records]

    def read(self, record: Record) -> np.ndarray:
        return read_rgb(PathManager.get_local_path(record["file_name"]), self.pixel_range)

    def from_pixels(self, rgb: np.ndarray, record: Record) -> Record:
        """Complete `record` with the image and, for training, its objects."""
        detection_utils.check_image_size(record, rgb)
        pixels = detection_utils.convert_PIL_to_numpy(Image.fromarray(rgb), self.image_format)
        sample = T.AugInput(pixels.copy())
        transforms = self.augmentations(sample)
        record["image"] = torch.from_numpy(sample.image.transpose(2, 0, 1).copy())
        size = sample.image.shape[:2]
        if self.is_train and non_crowd_annotations(record):
            record["instances"] = self.objects(non_crowd_annotations(record), transforms, size)
        elif self.is_train:  # The stock way fails here if it has to recompute boxes from masks.
            record["instances"] = detection_utils.annotations_to_instances([], size)
        record.pop("annotations", None)
        return record

    def objects(self, annotations: list[dict], transforms: Any, size: tuple[int, ...]) -> Instances:
        """Bitmaps go through one by one, so that only one has the image's size at a time."""
        bitmaps = self.use_instance_mask and self.instance_mask_format == "bitmask"
        parts = []
        for some in [[each] for each in annotations] if bitmaps else [annotations]:
            record: Record = {"annotations": copy.deepcopy(some)}
            self._transform_annotations(record, transforms, size)
            parts.append(record["instances"])
            if bitmaps:
                parts[-1].gt_masks = CroppedBitMasks.of(parts[-1].gt_masks)
        return Instances.cat(parts)
