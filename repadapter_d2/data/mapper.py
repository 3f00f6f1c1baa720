"""Turn a dataset record into the model's input."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data import DatasetMapper, detection_utils
from detectron2.data import transforms as T
from detectron2.structures import Instances
from detectron2.utils.file_io import PathManager
from PIL import Image

from ..config.nodes import with_overrides
from .augmentation import ShapeAugmentation, ToBGR, add_our_augmentations
from .cropped_masks import CroppedBitMasks
from .crops import random_tile
from .images import read_rgb
from .mask_transforms import MaskTransformer
from .mirroring import mirrored_classes
from .samples import Record, non_crowd_annotations
from .training_images import TrainingImages


class Mapper(DatasetMapper):
    """Detectron2's mapper on our image reader. `extra` augmentations follow the config's."""

    def __init__(
        self, cfg: CfgNode, is_train: bool = True, extra: Sequence[T.Augmentation] = ()
    ) -> None:
        # The stock settings ask the training set how keypoints flip, even for inference.
        stock = cfg if is_train else with_overrides(cfg, {"MODEL.KEYPOINT_ON": False})
        settings = self.from_config(stock, is_train)
        if is_train:
            augmentations = add_our_augmentations(settings["augmentations"], cfg.INPUT)
        else:  # With one size to choose from, it draws no random number.
            sizes = (cfg.INPUT.MIN_SIZE_TEST,), cfg.INPUT.MAX_SIZE_TEST
            augmentations = [T.ResizeShortestEdge(*sizes, "choice")]
        if cfg.INPUT.FORMAT == "BGR":
            augmentations.append(ToBGR())
        super().__init__(**settings | {"augmentations": [*augmentations, *extra]})
        self.tile, self.pixel_range = cfg.INPUT.TILE, cfg.INPUT.PIXEL_RANGE
        self.bands = cfg.INPUT.BANDS
        self.training_images = TrainingImages(cfg, self.read)
        self.mirrored_classes = torch.tensor(mirrored_classes(cfg.DATASETS.CLASSES))

    def __call__(self, record: Record) -> Record:
        record = dict(record)
        if not self.is_train:
            return self.from_pixels(self.read(record), record)
        rgb, reduction = self.training_images(record)
        if self.tile:
            rgb, record = random_tile(rgb, record, self.tile)
        # A copy, since a user's augmentation may write to the cached pixels.
        return self.from_pixels(rgb.copy(), record, is_reduced=reduction > 1)

    def batch(self, records: list[Record]) -> list[Record]:
        """Map the records of one batch, all to the same random size and orientation."""
        for augmentation in self.augmentations.augs:
            if isinstance(augmentation, ShapeAugmentation):
                augmentation.batch_draw = np.random.rand()
        return [self(record) for record in records]

    def read(self, record: Record, reduction: int = 1) -> np.ndarray:
        """Return the record's image as (H, W, 3) uint8 RGB. A JPEG is shrunk by `reduction`."""
        path = PathManager.get_local_path(record["file_name"])
        return read_rgb(path, self.pixel_range, self.bands, reduction)

    def from_pixels(self, rgb: np.ndarray, record: Record, is_reduced: bool = False) -> Record:
        """Complete `record` with the augmented image and, for training, its objects."""
        if not is_reduced:
            detection_utils.check_image_size(record, rgb)
        pixels = rgb
        if self.image_format not in ("RGB", "BGR"):
            pixels = detection_utils.convert_PIL_to_numpy(Image.fromarray(rgb), self.image_format)
        sample = T.AugInput(pixels)
        transforms = self.augmentations(sample)
        record["image"] = torch.from_numpy(sample.image.transpose(2, 0, 1).copy())
        if self.is_train:
            shapes = (record["height"], record["width"]), rgb.shape[:2], sample.image.shape[:2]
            annotations = non_crowd_annotations(record)
            record["instances"] = self.transform_objects(annotations, transforms, *shapes)
        record.pop("annotations", None)
        return record

    def transform_objects(
        self, annotations: list[dict], transforms: T.TransformList, *shapes: tuple[int, ...]
    ) -> Instances:
        """Return the objects as they are in the model's input.

        Args:
            transforms: from the image as it was read to the model's input.
            shapes: the height and width of the image as labelled, as read, and as the input.
        """
        full_shape, read_shape, input_shape = shapes
        from_full_size = T.ScaleTransform(*full_shape, *read_shape) + transforms
        flipped_keypoints = self.keypoint_hflip_indices
        transformed = [
            detection_utils.transform_instance_annotations(
                self.copy_coordinates(each),
                from_full_size,
                input_shape,
                keypoint_hflip_indices=flipped_keypoints,
            )
            for each in annotations
        ]
        objects = detection_utils.annotations_to_instances(transformed, input_shape)
        if not annotations:
            return objects
        if self.use_instance_mask and self.instance_mask_format == "bitmask":
            transform_mask = MaskTransformer(transforms, *shapes)
            patches = [transform_mask(each["segmentation"]) for each in annotations]
            objects.gt_masks = CroppedBitMasks(patches, input_shape)
        if self.recompute_boxes:
            objects.gt_boxes = objects.gt_masks.get_bounding_boxes()
        flips = sum(isinstance(each, T.HFlipTransform) for each in transforms.transforms)
        if flips % 2 and len(self.mirrored_classes):
            objects.gt_classes = self.mirrored_classes[objects.gt_classes]
        return detection_utils.filter_empty_instances(objects)

    def copy_coordinates(self, annotation: dict[str, Any]) -> dict[str, Any]:
        """Copy the fields that transforms change in place: box, keypoints and polygons."""
        copied = {key: annotation[key] for key in ("bbox_mode", "category_id")}
        # As floats, since a resize would round integers down.
        copied["bbox"] = [float(value) for value in annotation["bbox"]]
        if self.use_keypoint and "keypoints" in annotation:
            copied["keypoints"] = np.array(annotation["keypoints"], float)
        if self.use_instance_mask and self.instance_mask_format == "polygon":
            copied["segmentation"] = [np.array(each, float) for each in annotation["segmentation"]]
        return copied
