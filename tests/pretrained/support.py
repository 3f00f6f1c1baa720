"""Small stock detectors and their configs."""

import torch
from detectron2.modeling import build_model

from repadapter_d2.config.defaults import default_config
from repadapter_d2.pretrained.reading import read_file
from repadapter_d2.pretrained.weights import find_weights

from ..support import set_preprocessing

STAGES = ["res2", "res3", "res4", "res5"]
UNSET = ("INPUT.FORMAT", "MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD", "MODEL.RESNETS.STRIDE_IN_1X1")
# Keeps a bottleneck ResNet's structure at a sixty-fourth of its size.
NARROW = {
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 8,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 32,
}
C4 = {
    "MODEL.BACKBONE.NAME": "build_resnet_backbone",
    "MODEL.RESNETS.OUT_FEATURES": ["res4"],
    "MODEL.RPN.IN_FEATURES": ["res4"],
    "MODEL.ROI_HEADS.IN_FEATURES": ["res4"],
    "MODEL.ROI_HEADS.NAME": "Res5ROIHeads",
}


def config(depth=50, overrides=None):
    """A small Mask R-CNN FPN whose preprocessing is still unset."""
    cfg = default_config()
    for key, value in {
        **dict.fromkeys(UNSET),
        "MODEL.DEVICE": "cpu",
        "MODEL.MASK_ON": True,
        "MODEL.BACKBONE.NAME": "build_resnet_fpn_backbone",
        "MODEL.RESNETS.DEPTH": depth,
        "MODEL.RESNETS.RES2_OUT_CHANNELS": 64 if depth < 50 else 256,
        "MODEL.RESNETS.OUT_FEATURES": STAGES,
        "MODEL.FPN.IN_FEATURES": STAGES,
        "MODEL.FPN.OUT_CHANNELS": 8,
        "MODEL.RPN.IN_FEATURES": ["p3"],
        "MODEL.ROI_HEADS.NAME": "StandardROIHeads",
        "MODEL.ROI_HEADS.IN_FEATURES": ["p3"],
        "MODEL.ROI_HEADS.NUM_CLASSES": 2,
        "MODEL.ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "MODEL.ROI_BOX_HEAD.NUM_FC": 1,
        "MODEL.ROI_BOX_HEAD.FC_DIM": 16,
        "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
        **(overrides or {}),
    }.items():
        *parents, leaf = key.split(".")
        node = cfg
        for parent in parents:
            node = node[parent]
        node[leaf] = value
    return cfg


def narrow_config(overrides=None):
    return config(50, NARROW | (overrides or {}))


def narrow_detector(overrides=None, seed=0):
    """A detector in which every tensor differs from that of another seed."""
    cfg = narrow_config(overrides)
    set_preprocessing(cfg, None)
    torch.manual_seed(seed)
    model = build_model(cfg).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("norm.weight", "running_var")):
            tensor.uniform_(0.6, 1.0)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.1)
    return model


def open_weights(path, cfg):
    weights = find_weights(read_file(path), path, cfg)
    set_preprocessing(cfg, weights)
    return weights


def relative_error(actual, expected):
    return float((actual - expected).abs().max() / expected.abs().max())


def no_batches():
    raise AssertionError("nothing here needs calibration")
