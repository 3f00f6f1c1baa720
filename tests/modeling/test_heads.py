"""The class scores' starting bias, and the Dice loss."""

import json
from collections import Counter

import pytest
import torch
from detectron2.modeling.roi_heads.mask_head import mask_rcnn_loss
from detectron2.structures import BitMasks, Boxes, Instances
from detectron2.utils.events import EventStorage

from repadapter_d2.config.load import read_user_config
from repadapter_d2.engine.trainer import Trainer
from repadapter_d2.planner.plan import plan_new_run

from ..support import CONFIG, TINY


def roi_heads(scenes, options):
    trainer = Trainer(plan_new_run(read_user_config(CONFIG, TINY | options, scenes)))
    return trainer.model.roi_heads, trainer.cfg.DATASETS.CLASSES


def test_every_stage_starts_by_guessing_the_frequencies(scenes):
    options = {"MODEL.ROI_BOX_HEAD.FREQUENCY_BIAS": True, "MODEL.ROI_HEADS.NAME": "CascadeROIHeads"}
    heads, classes = roi_heads(scenes, options)
    labels = json.loads((scenes / "train.json").read_text())
    names = {each["id"]: each["name"] for each in labels["categories"]}
    counts = Counter(names[each["category_id"]] for each in labels["annotations"]) + Counter(
        classes
    )
    expected = [0.25 * counts[name] / counts.total() for name in classes] + [0.75]
    for stage in heads.box_predictor:
        assert stage.cls_score.bias.softmax(0).tolist() == pytest.approx(expected)


@pytest.mark.parametrize("is_agnostic", [True, False])
def test_the_dice_loss_comes_beside_detectron2s_own(scenes, is_agnostic):
    options = {"MODEL.ROI_MASK_HEAD.CLS_AGNOSTIC_MASK": is_agnostic}
    head = roi_heads(scenes, options | {"MODEL.ROI_MASK_HEAD.DICE_WEIGHT": 2})[0].mask_head
    masks, classes = torch.rand(3, 28, 28) < 0.2, torch.tensor([2, 0, 1])
    boxes = Boxes(torch.tensor([[0.0, 0, 28, 28]] * 3))
    objects = Instances(
        (28, 28), gt_masks=BitMasks(masks), gt_classes=classes, proposal_boxes=boxes
    )
    features = torch.randn(3, 16, 14, 14)
    torch.nn.init.normal_(head.predictor.weight)
    losses, logits = head(features, [objects[:0], objects]), head.layers(features)
    with EventStorage():
        torch.testing.assert_close(losses["loss_mask"], mask_rcnn_loss(logits, [objects]))

    expected = 0
    for outputs, index, mask in zip(logits.sigmoid(), classes, masks, strict=True):
        predicted = outputs[0 if is_agnostic else index]
        expected += 1 - (2 * predicted[mask].sum() + 1) / (predicted.sum() + mask.sum() + 1)
    torch.testing.assert_close(losses["loss_dice"], 2 * expected / 3)
    assert head(features[:0], [objects[:0]]) == dict.fromkeys(losses, 0)
