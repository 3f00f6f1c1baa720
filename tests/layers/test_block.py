import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn  # Imported later, as the profiler would, it holds on to the group.
import torch.multiprocessing as mp
from fvcore.nn.precise_bn import update_bn_stats
from torch import nn

from repadapter_d2.layers import FixedBatchNorm2d, RepAdapterConv2d, SyncedBatchNorm2d
from repadapter_d2.layers.moments import moments_are_cheaper

from ..support import assert_close, randomise_norms
from ..threads import assert_ended, threads
from .oracle import equation_4, trainable, trained_block

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def pretrained_pair(kernel=3):
    pair = nn.Sequential(nn.Conv2d(4, 16, kernel, bias=False), nn.BatchNorm2d(16))
    return randomise_norms(pair).double()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("share", [0.5, 0.1, 1.0])
def test_starts_as_the_pretrained_layer(training, kernel, share):
    pair, x = pretrained_pair(kernel).train(training), torch.randn(2, 4, 9, 9).double()
    block = RepAdapterConv2d(*pair, share=share).train(training)
    assert_close(block(x), pair(x), 1e-12)


def random_case(seed):
    """Even seeds are widening 1x1 layers, which take the moments path."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    if seed % 2:
        groups, kernel, dilation = (
            draw.choice([1, 1, 2]),
            draw.choice([1, 3, 3]),
            draw.choice([1, 1, 2]),
        )
        sizes = (groups * draw.randint(1, 6), groups * draw.randint(1, 6), kernel)
        conv = nn.Conv2d(*sizes, draw.randint(1, 2), kernel // 2 * dilation, dilation, groups)
    else:
        inputs = draw.randint(1, 5)
        conv = nn.Conv2d(
            inputs, inputs * draw.randint(3, 5), 1, (draw.randint(1, 2), draw.randint(1, 2))
        )
    x = torch.randn(draw.randint(1, 3), conv.in_channels, draw.randint(9, 14), draw.randint(9, 14))
    x = x.double() + draw.choice([0, 0, 1000])
    if draw.random() < 0.4:
        x[:, 0] = draw.choice([0, 3])
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    return conv, x.contiguous(memory_format=layout).requires_grad_(), layout


@pytest.mark.parametrize("path", ["fused", "as written", "fixed statistics"])
@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("device", DEVICES)
def test_outputs_gradients_and_statistics_match_equation_4(seed, path, device):
    conv, x, layout = random_case(seed)
    x = x.to(device)
    batch = path != "fixed statistics"
    norm_class = nn.BatchNorm2d if batch else FixedBatchNorm2d
    block = trained_block(conv, fuse=path != "as written", norm_class=norm_class)
    block.to(device, memory_format=layout).train().weight.requires_grad_(seed % 5 == 0)
    assert seed % 2 or moments_are_cheaper(block, x)
    before = copy.deepcopy(block)
    (expected,), moments = equation_4(block, [x], batch)
    actual = block(x)
    assert_close(actual, expected, 1e-8)

    inputs, d_y = [x, *trainable(block)], torch.randn_like(expected)
    gradients = (torch.autograd.grad(y, inputs, d_y) for y in (actual, expected))
    for ours, oracle in zip(*gradients, strict=True):
        # A constant channel's true gradient is zero, and both sides hold amplified rounding.
        torch.testing.assert_close(ours, oracle, rtol=1e-6, atol=1e-5 if x.mean() > 100 else 1e-8)
    step = 0.1 * batch
    for new, old, (mean, var) in zip(
        (block, block.tuned), (before, before.tuned), moments, strict=True
    ):
        assert_close(new.norm.running_mean, old.norm.running_mean.lerp(mean, step), 1e-9)
        assert_close(new.norm.running_var, old.norm.running_var.lerp(var, step), 1e-9)
        assert new.norm.num_batches_tracked == batch


def test_a_large_mean_keeps_the_variance_in_float32():
    block, x = trained_block(nn.Conv2d(4, 16, 1)), torch.randn(2, 4, 16, 16) + 1000
    (expected,), _ = equation_4(block, [x.double()], True)
    assert_close(block.float()(x), expected, 1e-3)


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("device", DEVICES)
def test_bfloat16_keeps_float32_statistics(kernel, device):
    block = trained_block(nn.Conv2d(4, 16, kernel)).to(device)
    x = torch.randn(2, 4, 16, 16, device=device).double()
    (expected,), _ = equation_4(block, [x.requires_grad_()], True)
    d_y = torch.randn_like(expected)
    d_expected = torch.autograd.grad(expected, [x, block.tuned.weight], d_y)
    with torch.autocast(device, torch.bfloat16):
        actual = block.float()(x.float())
    assert (actual.dtype, block.norm.running_var.dtype) == (torch.bfloat16, torch.float32)
    assert_close(actual, expected, 0.03)
    d_actual = torch.autograd.grad(actual, [x, block.tuned.weight], d_y.bfloat16())
    for ours, oracle in zip(d_actual, d_expected, strict=True):
        assert_close(ours, oracle, 0.03)


def test_evaluation_runs_one_convolution():
    block, x = trained_block(nn.Conv2d(4, 8, 3)).eval(), torch.randn(1, 4, 8, 8).double()
    with torch.profiler.profile() as profile:
        actual = block(x)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::convolution"), names.count("aten::batch_norm")) == (1, 0)
    assert_close(actual, equation_4(block, [x], False)[0][0], 1e-12)


def test_weight_decay_leaves_the_frozen_kernel_bit_identical():
    pair = pretrained_pair()
    block = RepAdapterConv2d(*pair)
    optimizer = torch.optim.SGD(block.parameters(), 0.1, momentum=0.9, weight_decay=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        block(torch.randn(2, 4, 8, 8).double()).relu().mean().backward()
        optimizer.step()
    assert torch.equal(block.weight, pair[0].weight)
    assert not torch.equal(block.tuned.weight, pair[0].weight)


def test_proposition_3_1_a_step_is_fine_tuning_at_zeta_squared():
    block = trained_block(nn.Conv2d(4, 8, 3), norm_class=FixedBatchNorm2d)
    norm = block.tuned.norm
    zeta = (norm.weight / (norm.running_var + norm.eps).sqrt()).detach()
    kernel, bias = (tensor.detach() for tensor in block.merged())
    x, rate = torch.randn(2, 4, 8, 8).double(), 0.05

    block(x).sin().sum().backward()
    torch.optim.SGD([block.tuned.weight], rate).step()
    plain_loss = nn.functional.conv2d(x, kernel.requires_grad_(), bias).sin().sum()
    (gradient,) = torch.autograd.grad(plain_loss, kernel)
    fine_tuned = kernel - rate * zeta.square().view(-1, 1, 1, 1) * gradient
    assert_close(block(x), nn.functional.conv2d(x, fine_tuned, bias), 1e-12)


def test_saving_and_reloading_change_nothing(tmp_path):
    block, fresh = trained_block(nn.Conv2d(4, 16, 3)), RepAdapterConv2d(*pretrained_pair())
    torch.save(block.state_dict(), tmp_path / "block.pth")
    fresh.load_state_dict(torch.load(tmp_path / "block.pth"))
    torch.testing.assert_close(fresh.state_dict(), block.state_dict(), rtol=0, atol=0)


def test_precise_bn_reaches_a_fused_layer():
    block, x = trained_block(nn.Conv2d(4, 16, 1)), torch.randn(2, 4, 12, 12).double() + 2
    assert moments_are_cheaper(block, x)
    update_bn_stats(block, [x], 1)
    for branch, (mean, var) in zip(
        (block, block.tuned), equation_4(block, [x], True)[1], strict=True
    ):
        assert_close(branch.norm.running_mean, mean, 1e-9)
        assert_close(branch.norm.running_var, var * 287 / 288, 1e-9)


def one_of_two_ranks(rank, store):
    others = threads()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    started = threads() - others
    for seed, fuse in ((seed, fuse) for seed in range(10) for fuse in (True, False)):
        conv, x, _ = random_case(seed)
        block = trained_block(conv, norm_class=SyncedBatchNorm2d, fuse=fuse)
        before = block.tuned.norm.running_var.clone()
        # The second rank has so few pixels that it takes another path than the first.
        inputs = [x, (x.detach()[:1, :, :1, :2] + 1).requires_grad_()]
        expected, moments = equation_4(block, inputs, True)
        d_y = [torch.randn_like(y) for y in expected]
        oracle = torch.autograd.grad(expected, [inputs[rank], *trainable(block)], d_y)
        with torch.profiler.profile() as profile:
            actual = block(inputs[rank])
        exchanges = [event.name for event in profile.events()].count("c10d::allreduce_")
        assert exchanges == (1 if fuse else 2)
        assert_close(actual, expected[rank], 1e-5)
        assert_close(block.tuned.norm.running_var, before.lerp(moments[1][1], 0.1), 1e-7)
        ours = torch.autograd.grad(actual, [inputs[rank], *trainable(block)], d_y[rank])
        for index, (gradient, wanted) in enumerate(zip(ours, oracle, strict=True)):
            if index:  # As DDP would.
                gradient = gradient.contiguous()
                dist.all_reduce(gradient)
            torch.testing.assert_close(gradient, wanted, rtol=1e-5, atol=1e-5)
    dist.destroy_process_group()
    assert_ended(started)


@pytest.mark.slow
def test_two_ranks_match_equation_4_on_the_joint_batch(tmp_path):
    mp.spawn(one_of_two_ranks, (tmp_path / "store",), nprocs=2)
