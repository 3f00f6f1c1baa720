"""Box decoding and overlaps, against Detectron2's and torchvision's."""

import pytest
import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from torchvision.ops import box_iou, generalized_box_iou

from repadapter_d2.modeling.box_math import BoxTransform, iou_and_giou


def random_boxes(count):
    corners = torch.rand(count, 2) * 60
    return torch.cat([corners, corners + 1 + torch.rand(count, 2) * 50], 1)


def assert_same_with_gradient(actual, expected, x):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3)
    d_y = torch.randn_like(expected)
    ours, oracle = (torch.autograd.grad(y, x, d_y, retain_graph=True) for y in (actual, expected))
    torch.testing.assert_close(ours, oracle, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("weights", [(1, 1, 1, 1), (10, 10, 5, 5), (1, 2, 3, 4)])
@pytest.mark.parametrize(("count", "classes"), [(0, 1), (0, 3), (1, 1), (40, 1), (40, 3)])
def test_decoding_is_detectron2s(weights, count, classes):
    torch.manual_seed(count + classes)
    # Some scales are beyond the clamp.
    deltas, boxes = (3 * torch.randn(count, 4 * classes)).requires_grad_(), random_boxes(count)
    actual, expected = (
        kind(weights).apply_deltas(deltas, boxes) for kind in (BoxTransform, Box2BoxTransform)
    )
    assert_same_with_gradient(actual, expected, deltas)


@pytest.mark.parametrize("count", [0, 1, 200])
def test_overlaps_are_torchvisions(count):
    torch.manual_seed(count)
    boxes, others = random_boxes(count).requires_grad_(), random_boxes(count)
    oracles = box_iou, generalized_box_iou
    for actual, oracle in zip(iou_and_giou(boxes, others), oracles, strict=True):
        assert_same_with_gradient(actual, oracle(boxes, others).diagonal(), boxes)


def test_boxes_with_no_area_do_not_overlap():
    point = torch.full((1, 4), 5.0)
    assert [float(each) for each in iou_and_giou(point, point)] == [0, 0]
