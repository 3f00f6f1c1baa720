"""Run a PyTorch detector through the pipeline, for scoring and predicting alike."""

import contextlib
import math
from collections import defaultdict
from functools import cached_property
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.data.detection_utils import convert_PIL_to_numpy
from detectron2.structures import Instances
from PIL import Image

from ..data.loader.mapper import Mapper
from ..data.samples import Record
from ..methods.base import CannotMerge
from ..modeling.builders import find_resnet
from ..modeling.feature_inputs import TakesFeatures
from ..modeling.frozen_layers import FrozenLayers
from ..standalone.detections import Detections
from ..standalone.instances import run_detectron2
from ..standalone.pipeline import Pipeline, PreparedImage
from ..utils.heap import return_freed_memory
from ..utils.threads import MAX_PIXELS_AT_ONCE, images_at_once, map_in_threads
from .conversions import to_instances

#: A batch has at most this many images on a GPU, and this many for each thread on a CPU.
MAX_BATCH_SIZE = 8


class InferenceModel(Pipeline):
    """Wraps a detector that is in evaluation mode, with the config's resizing, tiles and NMS.

    Args:
        trained_tile: the model's own INPUT.TILE, if `cfg` has another.
    """

    def __init__(self, model: Any, cfg: CfgNode, trained_tile: int | None = None) -> None:
        short_side, longest_side = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        tile = cfg.INPUT.TILE
        # Padding keeps the scale that the model was trained at. Any more would shrink the image.
        pad_to = tile if trained_tile is None else min(tile, trained_tile)
        super().__init__((short_side, longest_side), tile, pad_to, cfg.TEST.CROSS_CLASS_NMS)
        self.model, self.mapper = model, Mapper(cfg, False)
        self.cfg, self.on_cpu = cfg, cfg.MODEL.DEVICE == "cpu"
        #: How many images or tiles of a batch are predicted at once, in threads.
        self.at_once = 1
        if self.on_cpu:
            self.at_once = images_at_once((short_side or longest_side) * longest_side)
            # Several for each thread, so that few wait for the last image of a batch.
            self.batch_size = MAX_BATCH_SIZE * self.at_once if self.at_once > 1 else 1
        elif short_side:
            fitting = MAX_PIXELS_AT_ONCE // (short_side * longest_side)
            self.batch_size = min(max(fitting, 1), MAX_BATCH_SIZE)

    @cached_property
    def folded_layers(self) -> FrozenLayers | None:
        """The model's ResNet with its branches and its BN folded in, where that is possible."""
        if isinstance(self.model, TakesFeatures):
            with contextlib.suppress(CannotMerge):
                return FrozenLayers(self.model, self.cfg)
        return None

    def free_unfolded_resnet(self) -> None:
        """Drop the detector's own ResNet if only the folded one runs. Nothing else may need it."""
        return_freed_memory()  # While it folds, there are two copies of the ResNet.
        if self.on_cpu and self.folded_layers:
            find_resnet(self.model)[1].to("meta")
            return_freed_memory()  # Threads have heaps of their own, and could not use it.

    def prepare_record(self, record: Record) -> PreparedImage:
        """Return a dataset record's image, which a loader's worker may have prepared already."""
        return record.get("image") or self.prepare(self.mapper.read(record))

    def predict_records(self, records: list[Record]) -> list[Instances]:
        """Return the objects in dataset records, as Detectron2's evaluators take them."""
        return self.predict_instances(map_in_threads(self.prepare_record, records, self.at_once))

    def predict_instances(self, images: list[PreparedImage]) -> list[Instances]:
        sizes = [image.size for image in images]
        return list(map(to_instances, self.predict_batch(images), sizes))

    def model_input(self, resized_rgb: np.ndarray) -> torch.Tensor:
        """Return the pixels as (3, H, W), in any of Detectron2's colour formats."""
        pixels = convert_PIL_to_numpy(Image.fromarray(resized_rgb), self.cfg.INPUT.FORMAT)
        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())

    def run_model(self, images: list[np.ndarray]) -> list[Detections]:
        if self.on_cpu:
            as_input = self.folded_layers or (lambda image: {"image": image})

            def run_one(rgb: np.ndarray) -> Detections:
                return run_detectron2(self.model, [as_input(self.model_input(rgb))])[0]

            found = map_in_threads(run_one, images, self.at_once)
            if len(images) > 1:  # Images of many sizes leave gaps in each thread's heap.
                return_freed_memory()
            return found
        # Padding changes the features near an image's edge. So images run together only if each
        # would be padded to the same shape alone.
        multiple = self.model.backbone.size_divisibility or 1
        by_shape = defaultdict(list)
        for index, rgb in enumerate(images):
            by_shape[tuple(math.ceil(side / multiple) for side in rgb.shape[:2])].append(index)
        detected: dict[int, Detections] = {}
        for indices in by_shape.values():
            inputs = [{"image": self.model_input(images[index])} for index in indices]
            detected.update(zip(indices, run_detectron2(self.model, inputs), strict=True))
        return [detected[index] for index in range(len(images))]
