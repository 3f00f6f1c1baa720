"""Put pretrained weights into a model."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import Conv2d
from detectron2.modeling import ResNet
from torch import Tensor, nn

from ..utils.logs import logger
from .backbone import plain_resnet
from .heads import load_heads
from .preprocessing import only_reverses_channels
from .rescaling import is_folded, reestimate, rescale_filters
from .weights import Weights

Batches = Callable[[], Iterable[Tensor]]


def load_weights(
    model: Any, weights: Weights, cfg: CfgNode, batches: Batches, filter_norm: float = 0.0
) -> list[str]:
    """Load the ResNet, and the heads that fit. Return the names of the parameters not loaded.

    Args:
        model: a detector on its device, whose ResNet is stock or adapted.
        batches: gives preprocessed images [N, 3, H, W] on that device. It is called, once and on
            every rank, only if folded statistics have to be re-estimated.
        filter_norm: if positive, the L2 norm that the ResNet's filters are rescaled to.
    """
    plain = plain_resnet(weights, cfg).to(model.device)
    if weights.preprocessing and only_reverses_channels(cfg, weights.preprocessing):
        plain.stem.conv1.weight.copy_(plain.stem.conv1.weight.flip(1))
    logger.info(f"Loading {weights.description}")
    not_loaded = load_heads(model, weights, cfg)
    _reestimate_folded_layers(model, plain, not_loaded, cfg, batches)
    if filter_norm > 0:
        batch_statistics = cfg.MODEL.RESNETS.NORM != "FrozenBN"
        dead = sum(
            rescale_filters(conv, filter_norm, batch_statistics) for conv in _convolutions(plain)
        )
        logger.debug(f"Rescaled the filters to norm {filter_norm:g}, except {dead} near-dead ones")

    resnet = getattr(model.backbone, "bottom_up", model.backbone)
    resnet.load_state_dict(plain.state_dict(), strict=False)
    if hasattr(getattr(model, "roi_heads", None), "res5"):
        model.roi_heads.res5.load_state_dict(plain.res5.state_dict(), strict=False)
    return not_loaded


def _reestimate_folded_layers(
    model: Any, plain: ResNet, not_loaded: list[str], cfg: CfgNode, batches: Batches
) -> None:
    """Give real statistics to the folded layers of the ResNet and FPN that will train with BN."""
    norms = []
    if cfg.MODEL.RESNETS.NORM != "FrozenBN":
        norms = [conv.norm for conv in _convolutions(plain)]
    norms += [
        conv.norm
        for name, conv in model.backbone.named_children()
        if isinstance(getattr(conv, "norm", None), nn.BatchNorm2d | nn.SyncBatchNorm)
        and f"backbone.{name}.weight" not in not_loaded
    ]
    if not (folded := [norm for norm in norms if is_folded(norm)]):
        return
    with _with_resnet(model.backbone, plain) as backbone:
        images = reestimate(folded, backbone, batches())
    if images:
        logger.debug(
            f"Re-estimated the folded statistics of {len(folded)} layers on {images} images"
        )


@contextmanager
def _with_resnet(backbone: Any, plain: ResNet) -> Iterator[nn.Module]:
    """Yield the backbone in evaluation mode, with `plain` in place of its ResNet."""
    if not hasattr(backbone, "bottom_up"):
        yield plain
        return
    resnet, backbone.bottom_up = backbone.bottom_up, plain
    was_training = backbone.training
    try:
        yield backbone.eval()
    finally:
        backbone.train(was_training)
        backbone.bottom_up = resnet


def _convolutions(resnet: ResNet) -> list[Conv2d]:
    return [module for module in resnet.modules() if isinstance(module, Conv2d)]
