import json
import shlex

import pytest
import torch
import yaml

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


def with_stem_statistics(mean, variance):
    norm = {"weight": 0.3, "bias": 0.0, "running_mean": mean, "running_var": variance}
    stem = {f"bn1.{name}": torch.full((2,), value) for name, value in norm.items()}
    return TORCHVISION | stem | {"conv1.weight": torch.ones(2, 1, 1, 1)}


ZOO = {"__author__": "Detectron2 Model Zoo"}
GROUPED = torch.ones(8, 2, 3, 3)
UNKNOWN = {
    "a detector": DETECTOR,
    "Detectron2's names": DETECTRON2,
    "the zoo's ResNeXt": ZOO | DETECTOR | {"model.backbone.bottom_up.res2.0.conv2.weight": GROUPED},
    "the zoo's SyncBN": ZOO | DETECTOR | {"model.backbone.fpn_output2.norm.bias": torch.ones(1)},
    "Caffe2's ResNeXt": {"conv1_w": torch.ones(1), "res2_0_branch2b_w": GROUPED},
    "renamed Caffe weights": with_stem_statistics(0.5, 58.0**2),
    "renamed and folded": with_stem_statistics(0.0, 1.0),
}


@pytest.mark.parametrize("layout", UNKNOWN)
def test_unknown_preprocessing_is_refused_with_keys_that_work(layout, tmp_path, log):
    with pytest.raises(UserError, match="does not show which preprocessing") as refusal:
        resolve(UNKNOWN[layout], tmp_path)
    for line, expected in zip(str(refusal.value).splitlines()[1:], (BGR, RGB), strict=True):
        words = shlex.split(line.partition(": ")[2])
        typed = dict(zip(words[::2], map(yaml.safe_load, words[1::2]), strict=True))
        assert resolve(UNKNOWN[layout], tmp_path, typed) == expected
    with pytest.raises(UserError, match=r"defaults: MODEL\.RESNETS\.STRIDE_IN_1X1 True\n"):
        resolve(UNKNOWN[layout], tmp_path, typed | {"MODEL.RESNETS.STRIDE_IN_1X1": None})
    assert "WARNING" not in log.text


def test_layouts_that_fix_the_preprocessing(tmp_path, log):
    assert resolve(ZOO | DETECTOR, tmp_path) == BGR
    assert resolve(with_stem_statistics(0.5, 2.0), tmp_path) == RGB
    assert "WARNING" not in log.text


def test_an_exported_backbone_has_its_preprocessing_beside_it(tmp_path):
    (tmp_path / "backbone.json").write_text(json.dumps(RECORD))
    weights = find_weights(UNKNOWN["renamed and folded"], tmp_path / "backbone.pth", config())
    assert weights.preprocessing.std == [4, 5, 6]


def test_a_detector_without_statistics_is_not_assumed_to_have_batch_norm(tmp_path):
    content = DETECTOR | {"model.backbone.bottom_up.stem.conv1.norm.weight": torch.ones(1)}
    with pytest.raises(UserError, match="GroupNorm"):
        resolve(content, tmp_path)
    (tmp_path / "config.yaml").write_text("MODEL: {RESNETS: {NORM: FrozenBN}}")
    assert resolve(content, tmp_path) == BGR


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
