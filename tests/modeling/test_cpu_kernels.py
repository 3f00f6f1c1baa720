import random

import pytest
import torch
from torch import nn
from torchvision.ops import roi_align

from repadapter_d2.modeling.roi_align import ROIAlign
from repadapter_d2.modeling.sparse_conv import SparseGradientConv

from ..support import assert_close


def random_map(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    x = torch.randn(2, 3, draw.randint(1, 20), draw.randint(1, 20)).double()
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    return x.contiguous(memory_format=layout).requires_grad_(), draw


def assert_same_with_gradients(actual, expected, inputs, d_y=None):
    assert_close(actual, expected, 1e-12)
    d_y = torch.randn_like(expected) if d_y is None else d_y
    gradients = (torch.autograd.grad(y, inputs, d_y) for y in (actual, expected))
    for ours, oracle in zip(*gradients, strict=True):
        assert_close(ours, oracle, 1e-11)


@pytest.mark.parametrize("seed", range(15))
def test_roi_align_matches_torchvision(seed):
    x, draw = random_map(seed)
    size, ratio = draw.choice([2, 7]), draw.choice([0, 0, 2])
    corners = torch.rand(20, 2).double() * 90 - 15  # Some lie partly or wholly outside.
    sides = torch.rand(20, 2).double() ** 2 * 90
    sides[0] = 0
    rois = torch.cat([torch.randint(2, (20, 1)), corners, corners + sides], dim=1)
    expected = roi_align(x, rois, size, 0.25, ratio, aligned=True)
    assert_same_with_gradients(ROIAlign(size, 0.25, ratio)(x, rois), expected, [x])


def test_roi_align_of_no_boxes_is_empty_and_differentiable():
    x, _ = random_map(0)
    pooled = ROIAlign(7, 0.25, 0)(x, torch.zeros(0, 5))
    assert pooled.shape == (0, 3, 7, 7)
    assert not torch.autograd.grad(pooled.sum(), x)[0].any()


def test_roi_align_does_not_round_boxes_to_bfloat16():
    x = torch.randn(1, 2, 8, 300).bfloat16()
    rois = torch.tensor([[0, 1001.0, 3, 1043.0, 25]])
    with torch.autocast("cpu", torch.bfloat16):
        actual = ROIAlign(7, 0.25, 0)(x, rois)
    assert_close(actual, roi_align(x.float(), rois, 7, 0.25, 0, aligned=True), 0.01)


@pytest.mark.parametrize("seed", range(12))
def test_sparse_backward_matches_the_dense_one(seed):
    x, draw = random_map(seed)
    conv = nn.Conv2d(3, 5, 3, padding=1).double()
    expected = conv(x).relu()
    d_y = torch.randn_like(expected) * (torch.rand_like(expected) < draw.choice([0, 0.02, 1]))
    assert_same_with_gradients(SparseGradientConv(conv)(x), expected, [x, *conv.parameters()], d_y)
