"""The path that an accelerator takes: its numbers on a CPU, and its operators with no data."""

import copy

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY
from torch.utils._python_dispatch import TorchDispatchMode

from repadapter_d2.config.defaults import default_config
from repadapter_d2.config.nodes import with_overrides
from repadapter_d2.layers import block as blocks
from repadapter_d2.modeling.builders import memory_format

from ..support import NARROW, assert_close, randomise_norms

OPTIONS = "MODEL.TRANSFER.REP_ADAPTER."


def resnet(norm, settings=None):
    keys = {"MODEL.RESNETS.NORM": norm, "MODEL.RESNETS.OUT_FEATURES": ["res5"], **(settings or {})}
    builder = BACKBONE_REGISTRY.get("build_repadapter_resnet_backbone")
    return builder(with_overrides(default_config(), NARROW | keys), ShapeSpec(channels=3))


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(blocks, "is_launch_bound", lambda _: True)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"MODEL.BACKBONE.FREEZE_AT": 2, "MODEL.RESNETS.NUM_GROUPS": 2},
        {OPTIONS + "TRAIN_DELTA": False, OPTIONS + "TRAIN_FROZEN_KERNEL": True},
    ],
)
def test_folding_a_stage_at_once_equals_the_two_branches(as_on_a_gpu, settings, device):
    ours = randomise_norms(resnet("FrozenBN", settings)).double().to(device)
    ours.res4[1].conv2.tuned.norm.eps = 0.01
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.mul_(1 + 0.2 * torch.randn_like(parameter))
    written = copy.deepcopy(ours)
    for module in written.modules():
        module.fuse = False
    for _ in range(2):  # Gradients that shared memory would go wrong as they add up.
        x = torch.randn(2, 3, 64, 64, device=device).double()
        outputs = [model(x)["res5"] for model in (ours, written)]
        assert_close(*outputs, 1e-11)
        sum(y.sin().sum() for y in outputs).backward()
    for mine, theirs in zip(ours.parameters(), written.parameters(), strict=True):
        assert (mine.grad is None) == (not mine.requires_grad)
        if mine.requires_grad:
            assert_close(mine.grad, theirs.grad, 1e-9)


def test_a_failed_pass_leaves_no_folded_kernel_behind(as_on_a_gpu):
    model = randomise_norms(resnet("FrozenBN"))
    with pytest.raises(RuntimeError, match="channels"):
        model.res2(torch.randn(1, 5, 8, 8))
    block, x = model.res2[0].conv1, torch.randn(1, 8, 8, 8)
    block.tuned.weight.data.neg_()
    assert_close(block(x), block.two_branches(x), 1e-5)


def test_folding_at_once_follows_autocast(as_on_a_gpu):
    model, x = randomise_norms(resnet("FrozenBN")), torch.randn(1, 3, 64, 64)
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)["res5"]
    y.sum().backward()
    assert (y.dtype, model.res5[0].conv1.tuned.weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_close(y, model(x)["res5"], 0.03)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += not operator.is_view
        return operator(*args, **kwargs or {})


def launches(norm, settings=None):
    model, x = resnet(norm, settings).to("meta"), torch.empty(2, 3, 800, 1088, device="meta")
    with Launches() as counter:
        model(x)["res5"].sum().backward()
    return counter.count


@pytest.mark.slow
def test_a_gpu_is_sent_few_operators():
    assert launches("BN") <= launches("BN", {OPTIONS + "FUSE": False})
    assert launches("FrozenBN") <= 1.5 * launches("FrozenBN", {"MODEL.TRANSFER.METHOD": "finetune"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"MODEL.DEVICE": "cuda"}, torch.contiguous_format),
        ({"MODEL.DEVICE": "cuda", "SOLVER.AMP.ENABLED": True}, torch.channels_last),
        ({"MODEL.DEVICE": "cpu"}, torch.channels_last),
    ],
)
def test_the_layout_follows_the_device(settings, expected):
    assert memory_format(with_overrides(default_config(), settings)) == expected
