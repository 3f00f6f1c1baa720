"""Every published layout against timm's own model."""

import copy
from functools import cache

import pytest
import torch
from detectron2.modeling import build_model

from repadapter_d2.pretrained.loading import load_weights
from repadapter_d2.pretrained.sources import fetch

from .layouts import LAYOUTS
from .support import STAGES, config, no_batches, open_weights, relative_error

FROZEN = {"MODEL.RESNETS.NORM": "FrozenBN"}


@pytest.fixture(scope="module")
def expected(timm_resnet, photo):
    @cache
    @torch.no_grad()
    def features(depth, convention):
        model = timm_resnet(depth)
        if convention == "msra" and depth == 50:
            model = copy.deepcopy(model)
            for stage in (model.layer2, model.layer3, model.layer4):
                stage[0].conv1.stride, stage[0].conv2.stride = (2, 2), (1, 1)
        mean = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
        std = torch.tensor([0.228 if convention == "swav" else 0.229, 0.224, 0.225]).view(3, 1, 1)
        return model.forward_intermediates((photo / 255 - mean) / std, intermediates_only=True)[1:]

    return features


@torch.no_grad()
def worst_error(path, cfg, photo, expected):
    weights = open_weights(path, cfg)
    with torch.device("meta"):  # Random initialisation would take most of this test's time.
        cfg.MODEL.DEVICE = "meta"
        model = build_model(cfg)
    model = model.to_empty(device="cpu").eval()
    for tensor in model.state_dict().values():
        tensor.zero_()
    load_weights(model, weights, cfg, no_batches)
    image = photo.flip(1) if cfg.INPUT.FORMAT == "BGR" else photo
    mean, std = (torch.tensor(cfg.MODEL[key]).view(3, 1, 1) for key in ("PIXEL_MEAN", "PIXEL_STD"))
    actual = model.backbone.bottom_up((image - mean) / std)
    return max(relative_error(actual[s], e) for s, e in zip(STAGES, expected, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("depth", [18, 50])
def test_layout_gives_timms_features(
    depth, layout, timm_resnet, expected, photo, tmp_path, record_property
):
    write, convention = LAYOUTS[layout]
    path = tmp_path / "ending.says.nothing"
    write(dict(timm_resnet(depth).state_dict()), path)
    error = worst_error(path, config(depth, FROZEN), photo, expected(depth, convention))
    path.unlink()
    record_property("error", error)
    assert error < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("spec", "depth"),
    [
        ("hf://timm/resnet18.a1_in1k", 18),
        ("hf://timm/resnet50.a1_in1k/model.safetensors", 50),
        ("hf://microsoft/resnet-50", 50),
    ],
)
def test_published_file_gives_timms_features(spec, depth, expected, photo, record_property):
    error = worst_error(fetch(spec), config(depth), photo, expected(depth, "torchvision"))
    record_property("error", error)
    assert error < 1e-4


def test_setting_only_the_channel_order_keeps_the_function(expected, photo, log):
    cfg = config(18, {"INPUT.FORMAT": "BGR"})
    path = fetch("hf://timm/resnet18.a1_in1k")
    assert worst_error(path, cfg, photo, expected(18, "torchvision")) < 1e-4
    assert cfg.MODEL.PIXEL_MEAN == [103.53, 116.28, 123.675]
    assert "reversing the stem's input channels" in log.text
