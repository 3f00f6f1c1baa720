import json

import pytest
import torch

from repadapter_d2 import UserError
from repadapter_d2.pretrained.weights import find_weights

from ..support import set_preprocessing
from .layouts import under
from .support import config

RGB = ("RGB", [123.675, 116.28, 103.53], [58.395, 57.12, 57.375], False)
BGR = ("BGR", [103.53, 116.28, 123.675], [1.0, 1.0, 1.0], True)
TORCHVISION = {"conv1.weight": torch.ones(1), "layer1.0.conv1.weight": torch.ones(1)}
DETECTRON2 = {"stem.conv1.weight": torch.ones(1), "res2.0.conv1.weight": torch.ones(1)}
DETECTOR = {"model": under("backbone.bottom_up.", DETECTRON2)}
RECORD = {
    "format": 1,
    "classes": ["cat"],
    "preprocessing": {"format": "RGB", "mean": [1, 2, 3], "std": [4, 5, 6], "stride_in_1x1": True},
}


def resolve(content, folder, overrides=None):
    cfg = config(50, overrides)
    set_preprocessing(cfg, content and find_weights(content, folder / "model.pth", cfg))
    model = cfg.MODEL
    return cfg.INPUT.FORMAT, model.PIXEL_MEAN, model.PIXEL_STD, model.RESNETS.STRIDE_IN_1X1


def test_no_weights_give_detectron2s_defaults(tmp_path, log):
    assert resolve(None, tmp_path) == BGR
    assert "[103.53, 116.28, 123.675]" in log.text
    assert "WARNING" not in log.text


@pytest.mark.parametrize("content", [DETECTOR, DETECTRON2])
def test_unrecorded_preprocessing_is_assumed_aloud(content, tmp_path, log):
    assert resolve(content, tmp_path) == BGR
    assert "assuming Detectron2's default" in log.text


def test_explicit_setting_wins_with_a_warning(tmp_path, log):
    overrides = {"MODEL.PIXEL_STD": [1.0, 1.0, 1.0], "MODEL.RESNETS.STRIDE_IN_1X1": False}
    assert resolve(TORCHVISION, tmp_path, overrides) == ("RGB", RGB[1], [1, 1, 1], False)
    warnings = {record.message for record in log.records if record.levelname == "WARNING"}
    assert warnings == {
        "MODEL.PIXEL_STD is [1.0, 1.0, 1.0], but the weights were trained with "
        "[58.395, 57.12, 57.375]."
    }


def test_correcting_the_whole_convention_does_not_reverse_the_stem(tmp_path, log):
    overrides = {"INPUT.FORMAT": "BGR", "MODEL.PIXEL_STD": [1, 1, 1]}
    assert resolve(TORCHVISION, tmp_path, overrides) == (*BGR[:3], False)
    assert "reversing" not in log.text
    assert "INPUT.FORMAT is BGR, but the weights were trained with RGB" in log.text


def test_other_colour_space_needs_its_own_mean(tmp_path):
    with pytest.raises(UserError, match=r"INPUT\.FORMAT L, set MODEL\.PIXEL_MEAN"):
        resolve(TORCHVISION, tmp_path, {"INPUT.FORMAT": "L"})


def test_record_wins_over_the_config_beside_it(tmp_path):
    (tmp_path / "config.yaml").write_text("MODEL: {PIXEL_STD: [9, 9, 9]}")
    assert resolve(DETECTOR | {"repadapter": RECORD}, tmp_path) == (
        "RGB",
        [1, 2, 3],
        [4, 5, 6],
        True,
    )
    with pytest.raises(UserError, match="format 2 needs a newer"):
        resolve(DETECTOR | {"repadapter": RECORD | {"format": 2}}, tmp_path)


def test_detector_takes_the_config_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("INPUT: {FORMAT: RGB}")
    (tmp_path / "config.yaml").write_text("_BASE_: base.yaml\nMODEL: {PIXEL_MEAN: [1, 2, 3]}")
    assert resolve(DETECTOR, tmp_path) == ("RGB", [1, 2, 3], [1, 1, 1], True)
    assert resolve(TORCHVISION, tmp_path) == RGB


def test_config_beside_a_detector_runs_no_code(tmp_path):
    marker = tmp_path / "marker"
    (tmp_path / "config.yaml").write_text(f"MODEL: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(UserError, match=r"config\.yaml"):
        resolve(DETECTOR, tmp_path)
    assert not marker.exists()


@pytest.mark.parametrize(
    "text", ["", "[1", "MODEL: 3", "MODEL: {PIXEL_STD: [0, 1, 1]}", "MODEL: {RESNETS: {NORM: GN}}"]
)
def test_unusable_config_is_refused_by_name(text, tmp_path):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UserError, match=r"config\.yaml"):
        resolve(DETECTOR, tmp_path)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("config.json", {"pretrained_cfg": {"mean": [0.5] * 3}}, ("RGB", [127.5] * 3, *RGB[2:])),
        ("config.json", {"downsample_in_bottleneck": True}, (*RGB[:3], True)),
        ("preprocessor_config.json", {"image_std": [1] * 3}, (*RGB[:2], [255] * 3, False)),
    ],
)
def test_hub_configs_are_followed(name, fields, expected, tmp_path):
    (tmp_path / name).write_text(json.dumps(fields))
    assert resolve(TORCHVISION, tmp_path) == expected


def test_variant_with_a_plain_resnets_tensors_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "resnetblur50"}))
    with pytest.raises(UserError, match="anti-aliasing"):
        resolve(TORCHVISION, tmp_path)
