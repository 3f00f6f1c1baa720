"""The sum of two branches' kernels, against the formula and autograd."""

import pytest
import torch

from repadapter_d2.layers.kernels import weighted_sum

from ..support import assert_close


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(5, 4, 3, 3), (6, 2, 1, 1), (3, 1, 7, 7)])
def test_the_weighted_sum_keeps_the_layout_and_has_autograds_gradients(shape, layout):
    torch.manual_seed(0)
    frozen, tuned = (torch.randn(shape).to(torch.float64, memory_format=layout) for _ in range(2))
    delta, zeta = (torch.randn(shape[0]).double() for _ in range(2))
    inputs = [each.requires_grad_() for each in (frozen, delta, tuned, zeta)]
    actual = weighted_sum(*inputs)
    expected = frozen * delta[:, None, None, None] + tuned * zeta[:, None, None, None]
    assert_close(actual, expected, 1e-14)
    assert actual.is_contiguous(memory_format=layout)
    d_y = torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, inputs, d_y) for y in (actual, expected))
    for ours, oracle in zip(*gradients, strict=True):
        assert_close(ours, oracle, 1e-14)
