"""Each rule that does not depend on the time, on plain facts."""

import copy
import random

import numpy as np
import pytest
from detectron2.layers import paste_masks_in_image
from detectron2.structures import BitMasks, PolygonMasks

from repadapter_d2.config.load import read_user_config
from repadapter_d2.config.nodes import get_key
from repadapter_d2.planner.recipe import Choice, Recipe
from repadapter_d2.planner.rules import choose_recipe
from repadapter_d2.planner.warnings import config_warnings

from .support import GPU, LAPTOP, config_for, diagonal, facts_of, labels, recipe_for


@pytest.mark.parametrize(
    "box, options, depth",
    [
        (12, {}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "frozen"}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "finetune", "SOLVER.FROZEN_ITERS": 100}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "finetune"}, 18),
        (48, {"MODEL.TRANSFER.METHOD": "finetune"}, 50),
        (48, {"INPUT.TILE": 320}, 18),
        (48, {"MODEL.KEYPOINT_ON": True}, 18),
    ],
)
def test_a_cpu_takes_a_resnet_50_only_if_frozen_or_with_light_heads(box, options, depth):
    assert depth == config_for(labels(box=(box, box)), options).MODEL.RESNETS.DEPTH


@pytest.mark.parametrize("size, finest", [(320, "p2"), (640, "p3")])
def test_a_size_that_leaves_the_objects_small_keeps_the_finest_level(size, finest):
    cfg = config_for(labels((800, 800), (26, 26)), {"INPUT.MIN_SIZE_TEST": size})
    assert cfg.MODEL.RPN.IN_FEATURES[0] == finest


@pytest.mark.parametrize("box, finest", [(12, "p2"), (48, "p3"), (400, "p3")])
def test_light_heads_start_at_p3_unless_the_objects_are_small(box, finest):
    model = config_for(labels(box=(box, box)), minutes=2).MODEL
    assert (model.RESNETS.DEPTH, model.RPN.IN_FEATURES[0]) == (50, finest)
    assert len(model.ANCHOR_GENERATOR.SIZES) == len(model.RPN.IN_FEATURES)


@pytest.mark.parametrize("box, ratio", [((24, 120), 4.0), ((120, 24), 0.25), ((54, 54), 1.0)])
def test_anchors_span_the_objects(box, ratio):
    options = {"MODEL.WEIGHTS": "", "INPUT.MIN_SIZE_TEST": 320}
    anchors = config_for(labels(box=box), options).MODEL.ANCHOR_GENERATOR
    assert np.ravel(anchors.SIZES) == pytest.approx([18, 36, 72, 144, 288], rel=0.02)
    assert set(anchors.ASPECT_RATIOS[0]) == {0.5, 1.0, 2.0, ratio}


def test_one_crowded_image_does_not_set_the_cost_of_training():
    data = labels(images=20)
    data.train[0]["annotations"] *= 100
    rpn = config_for(data).MODEL.RPN
    assert (rpn.POST_NMS_TOPK_TRAIN, rpn.POST_NMS_TOPK_TEST) == (300, 1200)


def with_rare_class(x=200, images=50):
    data = labels(images=images, classes=("a", "rare"))
    objects = data.train[0]["annotations"]
    objects.append(objects[0] | {"category_id": 1, "bbox": [x, 0, 48, 48]})
    return data


@pytest.mark.parametrize("x, iou", [(200, 0.7), (2, 0)])
def test_nms_is_across_classes_unless_a_class_overlaps_others_in_the_labels(x, iou):
    assert iou == config_for(with_rare_class(x)).TEST.CROSS_CLASS_NMS


def test_rare_classes_are_drawn_more_often_unless_the_user_chose_a_sampler():
    recipe = recipe_for(with_rare_class())
    loader = recipe.cfg.DATALOADER
    assert (loader.SAMPLER_TRAIN, loader.REPEAT_THRESHOLD) == ("RepeatFactorTrainingSampler", 0.5)
    assert "5.0 times" in recipe.reasons()["Sampler"]  # The root of 0.5 / (1 / 50)
    assert recipe.cfg.MODEL.ROI_BOX_HEAD.FREQUENCY_BIAS
    for data, options in (
        (with_rare_class(images=2), {}),
        (with_rare_class(), {"DATALOADER.SAMPLER_TRAIN": "TrainingSampler"}),
    ):
        assert config_for(data, options).DATALOADER.SAMPLER_TRAIN == "TrainingSampler"


@pytest.mark.parametrize("weights, frozen", [({}, 2), ({"MODEL.WEIGHTS": ""}, 0)])
def test_a_cpu_gets_its_own_heads_and_freezes_only_what_is_pretrained(weights, frozen):
    options = weights | {"MODEL.TRANSFER.METHOD": "rep_adapter"}
    model = config_for(labels(box=(16, 16)), options).MODEL
    assert (model.ROI_BOX_HEAD.NUM_CONV, model.RPN.ANCHORS_PER_OBJECT) == (2, 8)
    assert (18, frozen) == (model.RESNETS.DEPTH, model.BACKBONE.FREEZE_AT)


@pytest.mark.parametrize("masks", [False, True])
def test_a_cpu_gets_a_cascade_on_half_the_samples(masks):
    heads = config_for(labels(masks=masks)).MODEL.ROI_HEADS
    assert heads.NAME == "CascadeROIHeads"
    assert (heads.BATCH_SIZE_PER_IMAGE, heads.POSITIVE_FRACTION) == (64, 0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"MODEL.ROI_HEADS.NAME": "StandardROIHeads"},
        {"MODEL.ROI_HEADS.IOU_THRESHOLDS": [0.6]},
        {"MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG": False},
        {"MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": (5.0, 5.0, 5.0, 5.0)},
    ],
)
def test_a_key_that_a_cascade_would_refuse_or_ignore_keeps_one_stage(options):
    heads = config_for(options=options).MODEL.ROI_HEADS
    assert (heads.NAME, heads.BATCH_SIZE_PER_IMAGE) == ("StandardROIHeads", 128)


def wires(thickness):
    data = labels(box=(400, 300), count=1, masks=True)
    for record in data.train:
        record["annotations"][0]["segmentation"] = [diagonal(0, 0, 400, 300, thickness)]
    return data


@pytest.mark.parametrize(
    "thickness, size, dice, warned",
    [(100, 28, 0, False), (14, 56, 1, False), (7, 112, 1, False), (2, 112, 1, True)],
)
def test_thin_objects_get_a_larger_mask_head_and_the_thinnest_a_warning(
    thickness, size, dice, warned
):
    data = wires(thickness)
    cfg = config_for(data)
    head = cfg.MODEL.ROI_MASK_HEAD
    assert (head.NUM_CONV, head.NORM) == (4, "GN")
    assert (size, dice) == (2 * head.POOLER_RESOLUTION, head.DICE_WEIGHT)
    assert ["'a' are so thin" in each for each in config_warnings(cfg, data)] == [True] * warned


@pytest.mark.parametrize("thickness", [4, 12, 30, 200])
@pytest.mark.parametrize("size", [28, 56])
def test_the_best_possible_iou_is_that_of_detectron2s_own_targets(thickness, size):
    data = wires(thickness)
    polygons = PolygonMasks([data.train[0]["annotations"][0]["segmentation"]])
    masks, boxes = BitMasks.from_polygon_masks(polygons, 480, 640), polygons.get_bounding_boxes()
    targets = masks.crop_and_resize(boxes.tensor, size).float()
    pasted = paste_masks_in_image(targets, boxes, (480, 640))
    iou = (pasted & masks.tensor).sum() / (pasted | masks.tensor).sum()
    assert data.mask_ious(size)[0] == pytest.approx(float(iou), abs=0.05)


def test_a_few_large_images_among_small_ones_get_tiles():
    data = labels((300, 300), (20, 20))
    data.train[0] |= {"width": 4000, "height": 3000}
    keys = config_for(data).INPUT
    assert (keys.TILE, keys.MIN_SIZE_TEST) == (320, 320)


@pytest.mark.parametrize(
    "spare_mb, devices, cache_mb", [(20000, 1, 4096), (3000, 2, 750), (0, 1, 1)]
)
def test_the_cache_takes_half_of_the_spare_memory(spare_mb, devices, cache_mb):
    machine = LAPTOP._replace(spare_memory=spare_mb << 20, devices=devices, local_devices=devices)
    recipe = recipe_for(machine=machine)
    assert cache_mb == recipe.cfg.SOLVER.FEATURE_CACHE_MB
    assert ("Cache" in recipe.reasons()) == (cache_mb < 4096)


def test_the_file_yields_to_the_rules_and_they_to_an_earlier_run_and_that_to_the_user():
    key = "MODEL.ANCHOR_GENERATOR.SIZES"
    file, user = read_user_config(None), read_user_config(None, {key: [[3]]})
    rule, earlier = (Choice({key: [[1]]}),), (Choice({key: [[2]]}),)
    recipes = [Recipe(file), Recipe(file, (), rule), Recipe(file, earlier, rule)]
    recipes.append(Recipe(user, earlier, rule))
    assert [get_key(recipe.cfg, key)[0] for recipe in recipes] == [[16], [1], [2], [3]]
    with pytest.raises(AssertionError, match="one rule"):
        recipes[1].with_choices(*rule)


@pytest.mark.parametrize("seed", range(8))
def test_any_facts_give_one_recipe_that_keeps_the_users_keys_and_changes_no_fact(seed):
    rng = random.Random(seed)
    side, box = rng.choice([100, 500, 3000]), rng.choice([10, 40, 90])
    data = labels((side, side), (box, box), images=rng.choice([3, 80]), masks=rng.random() < 0.5)
    settings = {"SOLVER.IMS_PER_BATCH": 6, "INPUT.MIN_SIZE_TEST": 200, "SOLVER.BASE_LR": 0.1}
    settings |= {"INPUT.SCALE_JITTER": 0.1, "MODEL.TRANSFER.METHOD": "lora", "INPUT.TILE": 64}
    options = dict(rng.sample(list(settings.items()), 2))
    facts = facts_of(data, options, rng.choice([None, 1, 90]), machine=rng.choice([LAPTOP, GPU]))
    before = copy.deepcopy((facts.user, data.train))
    first, second = choose_recipe(facts), choose_recipe(facts)
    assert (first.cfg, first.schedule) == (second.cfg, second.schedule)
    assert {key: get_key(first.cfg, key) for key in options} == options
    assert before == (facts.user, data.train)
