import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, it would hold on to the group.
import torch.multiprocessing as mp
from fvcore.nn.precise_bn import update_bn_stats
from torch import nn

from repadapter_d2.layers import SyncedBatchNorm2d
from repadapter_d2.layers.moments import from_input_moments, stratified

from ..support import assert_close
from .oracle import equation_4, trainable, trained_block

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def random_case(seed, **options):
    """Even seeds are wide enough for the covariance."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kernel, stride, dilation = ((draw.randint(1, n), draw.randint(1, n)) for n in (3, 2, 2))
    inputs, padding = draw.randint(1, 3), (draw.randint(0, 2), draw.randint(0, 2))
    outputs = draw.randint(1, 6) if seed % 2 else 4 * inputs * kernel[0] * kernel[1]
    block = trained_block(nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation), **options)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    x = torch.randn(draw.randint(2, 3), inputs, draw.randint(22, 27), draw.randint(22, 27)) + 1
    block.to(memory_format=layout).weight.requires_grad_(seed % 5 == 0)
    return block, x.double().contiguous(memory_format=layout).requires_grad_(seed % 7 > 0)


def pixels_of(block, x):
    return nn.Conv2d.forward(block, x)[:, 0].numel()


def assert_same_with_gradients(actual, expected, block, x):
    assert_close(actual, expected, 1e-10)
    inputs, d_y = [x] * x.requires_grad + trainable(block), torch.randn_like(expected)
    before = d_y.clone()
    gradients = (torch.autograd.grad(y, inputs, d_y) for y in (actual, expected))
    for ours, oracle in zip(*gradients, strict=True):
        torch.testing.assert_close(ours, oracle, rtol=1e-8, atol=1e-8)
    assert d_y.equal(before)


@pytest.mark.parametrize("seed", range(30))
def test_a_sample_of_every_pixel_is_equation_4(seed):
    block, x = random_case(seed)
    (expected,), _ = equation_4(block, [x], True)
    actual = from_input_moments(block, x, pixels_of(block, x))
    assert_same_with_gradients(actual, expected, block, x)


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.parametrize("device", DEVICES)
def test_a_sample_gives_equation_4_on_its_own_statistics(seed, device):
    block, x = (each.to(device) for each in random_case(seed, statistics_pixels=64))
    torch.manual_seed(seed)
    sample = stratified(64, pixels_of(block, x), device)
    (expected,), moments = equation_4(block, [x], True, sample)
    before = block.norm.running_mean.clone()
    torch.manual_seed(seed)
    assert_same_with_gradients(block(x), expected, block, x)
    assert_close(block.norm.running_mean, before.lerp(moments[0][0], 0.1), 1e-10)


@pytest.mark.parametrize(("count", "pixels"), [(4, 10), (7, 23), (16, 32)])
def test_each_stretch_gives_one_pixel_and_all_are_as_likely(count, pixels):
    torch.manual_seed(0)
    draws = torch.stack([stratified(count, pixels, "cpu") for _ in range(4000)])
    stretch = torch.arange(count) * pixels / count
    assert ((draws + 1 > stretch) & (draws < stretch + pixels / count)).all()
    shares = draws.flatten().bincount() / len(draws)
    torch.testing.assert_close(shares, torch.full([pixels], count / pixels), rtol=0, atol=0.035)


@pytest.mark.parametrize(
    ("settings", "limit", "exact"),
    [
        ({}, 64, False),
        ({}, 65, True),
        ({"groups": 2}, 16, True),
        ({"padding_mode": "reflect"}, 16, True),
        ({"padding": "same"}, 16, True),
    ],
)
def test_small_layers_and_unusual_ones_stay_exact(settings, limit, exact):
    conv = nn.Conv2d(4, 8, 3, **{"padding": 1} | settings)
    block, x = trained_block(conv, statistics_pixels=limit), torch.randn(2, 4, 8, 8).double()
    assert block(x).allclose(block.two_branches(x)) == exact


def test_recalibration_is_exact():
    block = trained_block(nn.Conv2d(4, 8, 3), statistics_pixels=16)
    x = torch.randn(2, 4, 12, 12).double()
    update_bn_stats(block, [x], 1)
    mean, var = equation_4(block, [x], True)[1][1]
    assert_close(block.tuned.norm.running_mean, mean, 1e-9)
    assert_close(block.tuned.norm.running_var, var * 199 / 200, 1e-9)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_is_near_float64(kernel, device):
    block = trained_block(nn.Conv2d(4, 16, kernel), statistics_pixels=128).to(device)
    x = torch.randn(2, 4, 16, 16, device=device).double().requires_grad_()
    torch.manual_seed(0)
    (expected,), _ = equation_4(block, [x], True, stratified(128, pixels_of(block, x), device))
    d_y = torch.randn_like(expected)
    d_expected = torch.autograd.grad(expected, [x, block.tuned.weight], d_y)
    torch.manual_seed(0)
    with torch.autocast(device, torch.bfloat16):
        actual = block.float()(x.float())
    assert (actual.dtype, block.norm.running_var.dtype) == (torch.bfloat16, torch.float32)
    d_actual = torch.autograd.grad(actual, [x, block.tuned.weight], d_y.bfloat16())
    for ours, oracle in zip((actual, *d_actual), (expected, *d_expected), strict=True):
        assert_close(ours, oracle, 0.03)


@pytest.mark.parametrize("kernel", [1, 3])
def test_no_patches_and_no_branch_outputs_are_kept(kernel):
    block = trained_block(nn.Conv2d(8, 32, kernel, padding=kernel // 2), statistics_pixels=256)
    x, saved = torch.randn(2, 8, 64, 64).double().requires_grad_(), {}

    def remember(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.numel()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
        block(x)
    sampled_outputs = 256 * 2 * 32 * (kernel == 3)
    assert 0 < sum(saved.values()) - x.numel() - sampled_outputs < 4 * block.weight.numel() + 2000


def one_of_two_ranks(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    for seed in range(1, 7):
        block, x = random_case(seed, norm_class=SyncedBatchNorm2d, statistics_pixels=64)
        pixels = pixels_of(block, x)
        # The second rank is too small to sample. Each counts for its pixels, not for its sample.
        inputs = [x, (x.detach()[:1, :, :5, :5] + 1).requires_grad_()]
        torch.manual_seed(seed)
        sample, others = stratified(64, pixels, "cpu"), torch.arange(pixels_of(block, inputs[1]))
        weighted = torch.cat([sample.repeat(pixels), (pixels + others).repeat(64)])
        expected, _ = equation_4(block, inputs, True, weighted)
        d_y = [torch.randn_like(y) for y in expected]
        oracle = torch.autograd.grad(expected, [inputs[rank], *trainable(block)], d_y)
        torch.manual_seed(seed)
        actual = block(inputs[rank])
        assert_close(actual, expected[rank], 1e-9)
        ours = torch.autograd.grad(actual, [inputs[rank], *trainable(block)], d_y[rank])
        for index, (gradient, wanted) in enumerate(zip(ours, oracle, strict=True)):
            if index:  # As DDP would.
                gradient = gradient.contiguous()
                dist.all_reduce(gradient)
            torch.testing.assert_close(gradient, wanted, rtol=1e-7, atol=1e-7)
    dist.destroy_process_group()


def test_two_ranks_pool_their_samples(tmp_path):
    mp.spawn(one_of_two_ranks, (tmp_path / "store",), nprocs=2)
