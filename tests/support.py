"""A detector small enough to train in a test, and ways to run it."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from repadapter_d2.config.nodes import mutable_copy

ROOT = Path(__file__).parents[1]

# ResNet-50's structure at a sixteenth of its width, from random weights.
NARROW = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.RESNETS.DEPTH": 50,
    "MODEL.RESNETS.STEM_OUT_CHANNELS": 8,
    "MODEL.RESNETS.WIDTH_PER_GROUP": 4,
    "MODEL.RESNETS.RES2_OUT_CHANNELS": 16,
    "MODEL.FPN.OUT_CHANNELS": 16,
    "MODEL.ROI_BOX_HEAD.FC_DIM": 32,
    "MODEL.ROI_MASK_HEAD.CONV_DIM": 8,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 16,
    "MODEL.RPN.POST_NMS_TOPK_TEST": 30,
    "INPUT.MIN_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 64,
    "DATALOADER.NUM_WORKERS": 0,
    "TEST.DETECTIONS_PER_IMAGE": 20,
    "TEST.PRECISE_BN.NUM_ITER": 2,
    "SEED": 1,
}
TINY = NARROW | {
    "MODEL.RESNETS.NORM": "BN",
    "MODEL.BACKBONE.FREEZE_AT": 0,
    "MODEL.TRANSFER.FILTER_NORM": 0,
    "SOLVER.OPTIMIZER": "SGD",
    "SOLVER.BASE_LR": 0.002,
    "SOLVER.IMS_PER_BATCH": 2,
    "SOLVER.MAX_ITER": 4,
    "SOLVER.WARMUP_ITERS": 2,
    "SOLVER.AMP.ENABLED": False,
}
CONFIG = "custom/mask_rcnn_R_18_FPN.yaml"


def words(settings):
    return [str(word) for pair in settings.items() for word in pair]


def tiny_config(data, output, settings=None):
    from repadapter_d2.engine import load_config

    return load_config(CONFIG, words(TINY | {"OUTPUT_DIR": output} | (settings or {})), data)


def train(cfg, resume=False):
    """Train from a config, and return the run's summary."""
    from detectron2.utils import comm

    from repadapter_d2 import api

    run = api.train(cfg, resume=resume)
    return run.summary if comm.is_main_process() else {}


def evaluate(cfg, weights=""):
    """Score as `train --eval-only` does."""
    from repadapter_d2 import api
    from repadapter_d2.config.load import read_user_config

    return api.evaluate_user_config(read_user_config(cfg), weights)


def prepare_data(cfg, training=True):
    """Load the config's data and complete it, as the planner does. Count the training images."""
    from repadapter_d2.data.catalog import load_datasets
    from repadapter_d2.data.settings import log_report, require_training_objects, with_datasets

    datasets = load_datasets(cfg, training=training)
    if training:
        require_training_objects(datasets)
    log_report(datasets)
    cfg.update(mutable_copy(with_datasets(cfg, datasets)))
    return len(datasets.train_records)


def starting_weights(cfg):
    """Open MODEL.WEIGHTS and set its preprocessing, as the planner does."""
    from repadapter_d2.runs.starting_weights import open_starting_weights, with_preprocessing

    weights = open_starting_weights(cfg)
    cfg.update(mutable_copy(with_preprocessing(cfg, weights)))
    return weights


def set_preprocessing(cfg, weights):
    from repadapter_d2.config.nodes import set_key
    from repadapter_d2.pretrained.preprocessing import resolve_preprocessing

    for key, value in resolve_preprocessing(cfg, weights).items():
        set_key(cfg, key, value)


def train_arguments(data, output, settings=None, flags=()):
    overrides = words(TINY | {"OUTPUT_DIR": output} | (settings or {}))
    return ["train", "--config-file", CONFIG, "--data", str(data), *flags, *overrides]


def python(*arguments, cwd=None, check=True):
    """Run a fresh interpreter, and return what it printed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        timeout=400,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def load(path):
    return torch.load(path, weights_only=True)


@torch.no_grad()
def randomise_norms(module):
    """Make every BN differ from the identity, as a trained one does."""
    for norm in module.modules():
        if hasattr(norm, "running_var"):
            nn.init.uniform_(norm.weight, 0.3, 0.8)
            nn.init.uniform_(norm.running_var, 0.5, 2)
            nn.init.normal_(norm.bias, 0, 0.3)
            nn.init.normal_(norm.running_mean, 0, 0.3)
    return module


def assert_close(actual, expected, tolerance):
    """The largest difference, relative to the largest expected value."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max().clamp(min=1e-3), (
        actual - expected
    ).abs().max() / expected.abs().max()


def stock_detector(settings, state):
    """Detectron2's own model, strictly loaded."""
    from detectron2.config import CfgNode, get_cfg
    from detectron2.modeling import build_model

    cfg = get_cfg()
    cfg.merge_from_other_cfg(CfgNode(settings))
    model = build_model(cfg)
    model.load_state_dict(state)
    return model.eval()


def zoo_file(name):
    """One of Detectron2's own configs. Importing `model_zoo` would need pkg_resources."""
    import detectron2

    package = Path(detectron2.__file__).parent
    places = (package / "model_zoo/configs" / name, package.parent / "configs" / name)
    return str(next(path for path in places if path.exists()))


def assert_among(found, others):
    """Match the better half of `found`. Near ties may decide which ones come last."""
    for row in range((len(found) + 1) // 2):
        is_same = np.abs(others.boxes - found.boxes[row]).max(axis=1) <= 0.05
        is_same &= np.abs(others.scores - found.scores[row]) <= 1e-3
        (other,) = np.flatnonzero(is_same & (others.classes == found.classes[row]))
        if found.masks:
            assert np.abs(others.masks[other][0][1] - found.masks[row][0][1]).max() <= 0.01


def as_cascade(checkpoint):
    """Three stages that start from the trained one, and differ."""
    checkpoint.cfg.MODEL.ROI_HEADS.NAME = "CascadeROIHeads"
    for key in [key for key in checkpoint.model if key.startswith("roi_heads.box_")]:
        value = checkpoint.model.pop(key)
        for stage in range(3):
            staged = re.sub(r"(box_head|box_predictor)", rf"\1.{stage}", key)
            checkpoint.model[staged] = value * (1 + stage / 4) if "predictor" in key else value
