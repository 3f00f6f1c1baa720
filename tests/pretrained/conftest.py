import logging
from functools import cache

import numpy as np
import pytest
import timm
import torch
from matplotlib import cbook
from PIL import Image


@pytest.fixture(scope="session")
def photo():
    """A real photograph: RGB, 0 to 255, [1, 3, 160, 128]."""
    with cbook.get_sample_data("grace_hopper.jpg") as file:
        pixels = np.array(Image.open(file).convert("RGB").resize((128, 160)))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].float().contiguous()


@pytest.fixture(scope="session")
def timm_resnet():
    return cache(lambda depth: timm.create_model(f"resnet{depth}.a1_in1k", pretrained=True).eval())


@pytest.fixture
def log(caplog):
    """`caplog`, also where another test has stopped the package's log from propagating."""
    logger = logging.getLogger("repadapter_d2")
    logger.addHandler(caplog.handler)
    caplog.set_level(logging.DEBUG, logger.name)
    yield caplog
    logger.removeHandler(caplog.handler)
