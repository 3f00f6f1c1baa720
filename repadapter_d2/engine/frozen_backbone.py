"""Run a frozen ResNet with its BN folded in, no backward pass, and a cache of its features."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ResNet, build_resnet_backbone
from torch import Tensor
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..layers.norms import convolution_dtype
from ..methods import build_method
from ..methods.base import conv_layers
from ..modeling.builders import memory_format
from ..utils.cached_work import WorkCache

#: The stride of a ResNet's last stage, to a multiple of which inference pads an image.
PADDING = 32


class CompactFeatures(NamedTuple):
    """One stage's output for one image, in 8 bits. It follows a ReLU, so it is never negative."""

    levels: Tensor
    #: For each channel, the value of one level.
    scale: Tensor

    @classmethod
    def of(cls, features: Tensor) -> "CompactFeatures":
        """Quantise (1, C, H, W) features to 8 bits, with one scale for each channel."""
        scale = features.amax((2, 3), keepdim=True).float().clamp(min=1e-12) / 255
        return cls((features / scale).round().to(torch.uint8), scale)


def padded_batch(
    images: list[CompactFeatures], height: int, width: int, layout: torch.memory_format
) -> Tensor:
    """Return the images' features as one batch of floats, padded with zeros to this size."""
    scales = torch.cat([image.scale for image in images])
    # In the type and layout that the FPN's convolutions take, as each conversion is a slow copy.
    shape, dtype = (*scales.shape[:2], height, width), convolution_dtype(scales)
    batch = torch.empty(shape, dtype=dtype, device=scales.device, memory_format=layout).zero_()
    for padded, (levels, _) in zip(batch, images, strict=True):
        padded[:, : levels.shape[2], : levels.shape[3]] = levels[0]
    return batch.mul_(scales.to(dtype))


class FrozenBackbone:
    """Computes the features of a model's ResNet as it is now, and keeps those that fit in a cache.

    With SOLVER.FEATURE_CACHE_MB, each image is run alone and its features are rounded to 8 bits,
    kept or not. So no result depends on what is in the cache, and resuming is exact.
    """

    def __init__(self, resnet: ResNet, cfg: CfgNode) -> None:
        self.resnet, self.folded = resnet, folded_copy(resnet, cfg)
        self.strides = {name: shape.stride for name, shape in resnet.output_shape().items()}
        self.layout = memory_format(cfg)
        self.uses_cache = cfg.SOLVER.FEATURE_CACHE_MB > 0
        self.cache = WorkCache(cfg.SOLVER.FEATURE_CACHE_MB << 20, size_of)

    @contextlib.contextmanager
    def in_place_of_resnet(self) -> Iterator[None]:
        """Replace the ResNet's `forward` with `features` within the block."""
        self.resnet.forward = self.features
        try:
            yield
        finally:
            del self.resnet.forward

    @torch.no_grad()
    def features(self, batch: Tensor) -> dict[str, Tensor]:
        """Return each output stage's features for normalised, padded images of (N, 3, H, W)."""
        if not self.uses_cache:
            return self.folded(batch)
        per_image = [self.image_features(without_padding(image)) for image in batch]
        features = {}
        for name, stride in self.strides.items():
            height, width = (-(-side // stride) for side in batch.shape[2:])
            stage = [each[name] for each in per_image]
            features[name] = padded_batch(stage, height, width, self.layout)
        return features

    def image_features(self, image: Tensor) -> dict[str, CompactFeatures]:
        """Return one image's features from the cache, or compute and, if they fit, cache them."""

        def compute() -> dict[str, CompactFeatures]:
            return {name: CompactFeatures.of(x) for name, x in self.folded(image[None]).items()}

        key = image.shape, hashlib.sha256(image.contiguous().cpu().numpy().data).digest()
        return self.cache.get(key, compute)


def size_of(features: dict[str, CompactFeatures]) -> int:
    return sum(tensor.nbytes for stage in features.values() for tensor in stage)


def without_padding(image: Tensor) -> Tensor:
    """Cut off the zeros that pad an image of (3, H, W) to its batch, down to a multiple of 32."""
    is_filled = image.any(0)
    height, width = (
        int(is_filled.any(axis).cumsum(0).argmax()) // PADDING * PADDING + PADDING
        for axis in (1, 0)
    )
    return image[:, :height, :width]


def folded_copy(resnet: ResNet, cfg: CfgNode) -> ResNet:
    """Return a plain ResNet with the same function, with each BN folded into its convolution."""
    with torch.random.fork_rng(devices=[]):
        plain = build_resnet_backbone(cfg, ShapeSpec(channels=len(cfg.MODEL.PIXEL_MEAN)))
    # In float64, so that untrained branches fold to the same bits as the plain layers do.
    plain.double().load_state_dict(build_method(cfg).merge(resnet))
    for _, conv in conv_layers(plain):
        norm, conv.norm = conv.norm, None
        conv.weight, conv.bias = fuse_conv_bn_weights(
            conv.weight, None, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
    device = next(resnet.parameters()).device
    return plain.requires_grad_(False).to(device, torch.float32, memory_format=memory_format(cfg))
