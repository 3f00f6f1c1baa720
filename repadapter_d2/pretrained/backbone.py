"""Check a file's ResNet against the config, and build it as a stock module."""

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ResNet, build_resnet_backbone

from ..config.nodes import with_overrides
from ..utils.errors import UserError
from .weights import Weights, architecture


def check_backbone(weights: Weights, cfg: CfgNode) -> None:
    """Refuse weights that are not exactly the configured ResNet."""
    expected = _empty_resnet(cfg).state_dict()
    stages = dict.fromkeys(_stage(name) for name in expected)
    found = {name: tensor for name, tensor in weights.backbone.items() if _stage(name) in stages}
    missing = [name for name in expected if name not in found]
    unknown = [name for name in found if name not in expected]
    misshapen = [
        f"{name} {list(found[name].shape)} instead of {list(tensor.shape)}"
        for name, tensor in expected.items()
        if name in found and found[name].shape != tensor.shape
    ]
    if not (missing or unknown or misshapen):
        return
    present = {_stage(name) for name in found}
    if absent := [stage for stage in stages if stage not in present]:
        causes = [f"it has no {', '.join(absent)}"]
    else:
        groups = {"missing": missing, "unknown": unknown, "of another shape": misshapen}
        causes = [f"{len(keys)} {kind}, such as {keys[0]}" for kind, keys in groups.items() if keys]
        causes[0] = f"of its tensors, {causes[0]}"
    raise UserError(
        f"{weights.path} holds {architecture(weights.backbone)}, which does not fit MODEL.RESNETS "
        f"(DEPTH {cfg.MODEL.RESNETS.DEPTH}, NUM_GROUPS {cfg.MODEL.RESNETS.NUM_GROUPS}, "
        f"WIDTH_PER_GROUP {cfg.MODEL.RESNETS.WIDTH_PER_GROUP}): {'; '.join(causes)}."
    )


def plain_resnet(weights: Weights, cfg: CfgNode) -> ResNet:
    """Return a stock ResNet with FrozenBN that holds its own copy of the weights."""
    check_backbone(weights, cfg)
    resnet = _empty_resnet(cfg)
    state = {name: weights.backbone[name].clone() for name in resnet.state_dict()}
    resnet.load_state_dict(state, assign=True)
    return resnet.eval().requires_grad_(False)


def _empty_resnet(cfg: CfgNode) -> ResNet:
    """Build the config's ResNet without storage, with C4's res5 as a stage of it."""
    stages = [*cfg.MODEL.RESNETS.OUT_FEATURES]
    if cfg.MODEL.ROI_HEADS.NAME == "Res5ROIHeads":
        stages.append("res5")
    cfg = with_overrides(
        cfg, {"MODEL.RESNETS.NORM": "FrozenBN", "MODEL.RESNETS.OUT_FEATURES": stages}
    )
    channels = 3 if cfg.MODEL.PIXEL_MEAN is None else len(cfg.MODEL.PIXEL_MEAN)
    try:
        with torch.device("meta"):  # Takes no memory and leaves the random state alone.
            return build_resnet_backbone(cfg, ShapeSpec(channels=channels))
    except KeyError as error:
        raise UserError(f"MODEL.RESNETS.OUT_FEATURES or DEPTH: a ResNet has no {error}.") from error
    except AssertionError as error:
        raise UserError(f"MODEL.RESNETS: {error}") from error


def _stage(name: str) -> str:
    return name.partition(".")[0]
