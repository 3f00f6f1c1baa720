"""A whole detector as the start of another."""

import pytest
import torch

from repadapter_d2.pretrained.loading import load_weights
from repadapter_d2.pretrained.weights import find_weights

from .support import C4, narrow_config, narrow_detector, no_batches, relative_error

PER_CLASS = [
    f"roi_heads.{layer}.{tensor}"
    for layer in ("box_predictor.cls_score", "box_predictor.bbox_pred", "mask_head.predictor")
    for tensor in ("weight", "bias")
]


def transfer(source, overrides, classes=(), batches=no_batches):
    cfg = narrow_config(overrides)
    weights = find_weights({"model": source.state_dict()}, "absent/model.pth", cfg)
    weights.classes = list(classes)
    target = narrow_detector(overrides, seed=1)
    return target, load_weights(target, weights, cfg, batches)


def differing(source, target):
    before = source.state_dict()
    return [key for key, tensor in target.state_dict().items() if not tensor.equal(before[key])]


@pytest.mark.slow
@pytest.mark.parametrize("overrides", [{}, C4, {"MODEL.RESNETS.NORM": "FrozenBN"}])
def test_same_detector_loads_whole(overrides):
    source = narrow_detector(overrides)
    target, not_loaded = transfer(source, overrides)
    assert not_loaded == differing(source, target) == []


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"MODEL.ROI_HEADS.NUM_CLASSES": 5}, "other classes"),
        ({"DATASETS.CLASSES": ["cow", "hen"]}, "other classes"),
    ],
)
def test_heads_for_other_classes_start_afresh(overrides, reason, log):
    source = narrow_detector()
    target, not_loaded = transfer(source, overrides, ["cat", "dog"])
    assert not_loaded == differing(source, target) == PER_CLASS
    assert not set(PER_CLASS) & set(differing(narrow_detector(overrides, seed=1), target))
    assert f"Starting afresh ({reason}): roi_heads.box_predictor.cls_score" in log.text


@pytest.mark.parametrize("known", [["cat", "dog"], []])
def test_each_class_keeps_its_rows_by_name_also_from_coco(known):
    count, (cat, dog) = (2, (0, 1)) if known else (80, (15, 16))
    source = narrow_detector({"MODEL.ROI_HEADS.NUM_CLASSES": count})
    wanted = {"MODEL.ROI_HEADS.NUM_CLASSES": 3, "DATASETS.CLASSES": ["Dog", "yeti", "cat"]}
    before, after = source.state_dict(), transfer(source, wanted, known)[0].state_dict()
    for key in PER_CLASS:
        size = 4 if "bbox_pred" in key else 1
        old, new = before[key].split(size), after[key].split(size)
        assert new[0].equal(old[dog]) and new[2].equal(old[cat])
        assert not any(new[1].equal(rows) for rows in old[:count])
        assert "cls_score" not in key or new[3].equal(old[count])
    layer = "roi_heads.box_predictor.cls_score"
    probabilities = (after[f"{layer}.weight"].sum(1) + after[f"{layer}.bias"]).softmax(0)
    assert probabilities[1] / probabilities[3] == pytest.approx(0.01, rel=1e-4)


def test_class_agnostic_head_is_kept_for_other_classes():
    agnostic = {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": True, "DATASETS.CLASSES": ["a", "b"]}
    _, not_loaded = transfer(narrow_detector(agnostic), agnostic, ["cat", "dog"])
    assert not_loaded == [name for name in PER_CLASS if "bbox_pred" not in name]


def test_layers_that_one_side_lacks_are_reported(log):
    boxes_only = {"MODEL.MASK_ON": False}
    assert transfer(narrow_detector(), boxes_only)[1] == []
    assert "no such layers: roi_heads.mask_head.deconv, roi_heads.mask_head.predictor" in log.text
    _, not_loaded = transfer(narrow_detector(boxes_only), {})
    assert len(not_loaded) == 4
    assert "(not in the file): roi_heads.mask_head.deconv" in log.text


def test_plain_resnet_leaves_every_other_parameter_unloaded():
    cfg, target = narrow_config(C4), narrow_detector(C4, seed=1)
    backbone = narrow_detector().backbone.bottom_up.state_dict()
    not_loaded = load_weights(target, find_weights(backbone, "backbone.pth", cfg), cfg, no_batches)
    assert target.roi_heads.res5[2].conv3.weight.equal(backbone["res5.2.conv3.weight"])
    assert {name.split(".")[1] for name in not_loaded} == {"rpn_head", "box_predictor", "mask_head"}


@pytest.mark.parametrize(("before", "after"), [("BN", ""), ("", "FrozenBN"), ("", "BN")])
@torch.no_grad()
def test_fpn_bias_and_batch_norm_convert_exactly(before, after):
    source, images = narrow_detector({"MODEL.FPN.NORM": before}), torch.randn(2, 3, 64, 64)
    target, not_loaded = transfer(source, {"MODEL.FPN.NORM": after}, batches=lambda: [images])
    assert not_loaded == []
    actual = target.backbone(images)
    for level, expected in source.backbone(images).items():
        assert relative_error(actual[level], expected) < 1e-5


def test_fpn_with_group_norm_starts_afresh(log):
    wide = {"MODEL.FPN.OUT_CHANNELS": 32}
    _, not_loaded = transfer(narrow_detector(wide), wide | {"MODEL.FPN.NORM": "GN"})
    assert len(not_loaded) == 8 * 3
    assert "(another kind of normalisation): backbone.fpn_lateral2" in log.text
