"""Re-estimated statistics and rescaled filters leave the function as it was."""

import copy

import pytest
import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from detectron2.modeling import build_model
from torch import nn
from torch.nn import functional

from repadapter_d2.engine.launch import process_group
from repadapter_d2.modeling.builders import build_repadapter_resnet_fpn_backbone
from repadapter_d2.pretrained.loading import load_weights
from repadapter_d2.pretrained.origin import MSRA
from repadapter_d2.pretrained.rescaling import reestimate, rescale_filters
from repadapter_d2.pretrained.weights import find_weights

from ..support import set_preprocessing
from .support import C4, config, narrow_config, narrow_detector, no_batches, relative_error

FROZEN = {"MODEL.RESNETS.NORM": "FrozenBN"}


@pytest.fixture(scope="module")
def images(photo):
    return (torch.cat([photo, photo.flip(3) * 0.7]) - 115) / 58


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def start(content, cfg, batches=no_batches, filter_norm=0.0, path="absent/model.pth"):
    weights = find_weights(content, path, cfg)
    weights.preprocessing = weights.preprocessing or MSRA
    set_preprocessing(cfg, weights)
    model = build_model(cfg)
    load_weights(model, weights, cfg, batches, filter_norm)
    return model


def fold(conv):
    norm = conv.norm
    slope = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    conv.weight.copy_(conv.weight * slope.view(-1, 1, 1, 1))
    norm.bias.copy_(norm.bias - slope * norm.running_mean)
    norm.weight.fill_(1)
    norm.running_mean.zero_()
    norm.running_var.fill_(1 - norm.eps)


def layers(module):
    return [each for each in module.modules() if isinstance(each, Conv2d) and each.norm]


def worst_error(actual, expected):
    return max(relative_error(actual[name], expected[name]) for name in expected)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "filter_norm"), [(18, 0), (18, 1), (50, 0), (50, 1)])
def test_start_from_merged_weights_keeps_the_function_in_both_modes(
    depth, filter_norm, timm_resnet, images, record_property
):
    merged = start(timm_resnet(depth).state_dict(), config(depth, FROZEN)).eval()
    for conv in layers(merged):
        fold(conv)
    expected, unseen = merged.backbone(images), images[:1].flip(2)
    cfg = config(depth, {"MODEL.FPN.NORM": "BN", "MODEL.RESNETS.STRIDE_IN_1X1": False})
    model = start({"model": merged.state_dict()}, cfg, lambda: [images], filter_norm)

    assert all(module.training for module in model.modules())
    evaluating = worst_error(model.eval().backbone(unseen), merged.backbone(unseen))
    training = worst_error(model.train().backbone(images), expected)
    record_property("error", (evaluating, training))
    assert evaluating < 1e-4
    assert training < 1e-3


def test_adapted_resnet_starts_from_folded_weights_as_a_stock_one_does(images):
    merged = narrow_detector(FROZEN)
    for conv in layers(merged):
        fold(conv)
    cfg = narrow_config({"MODEL.BACKBONE.NAME": build_repadapter_resnet_fpn_backbone.__name__})
    model = start({"model": merged.state_dict()}, cfg, lambda: [images], filter_norm=1)
    for training in (False, True):
        assert worst_error(model.train(training).backbone(images), merged.backbone(images)) < 1e-3


@pytest.mark.parametrize("placeholder", [1.0, 1 - 1e-5])
def test_only_the_folded_layers_are_reestimated(placeholder, images, log):
    source = narrow_detector(C4)
    for conv in (source.backbone.res3[1].conv2, source.roi_heads.res5[0].shortcut):
        fold(conv)
        conv.norm.running_var.fill_(placeholder)
    before = source.state_dict()
    after = start({"model": before}, narrow_config(C4), lambda: [images]).state_dict()
    changed = {key.rpartition(".")[0] for key in before if not before[key].equal(after[key])}
    assert changed == {"backbone.res3.1.conv2.norm", "roi_heads.res5.0.shortcut.norm"}
    assert "statistics of 2 layers on 2 images" in log.text


def test_absent_statistics_count_as_folded_and_no_images_change_nothing(images, log, tmp_path):
    source = narrow_detector()
    for conv in layers(source):
        fold(conv)
    state = {key: value for key, value in source.state_dict().items() if "running" not in key}
    path = tmp_path / "model.pth"
    path.with_name("config.yaml").write_text("MODEL: {RESNETS: {NORM: FrozenBN}}")
    for batches in ([], [images]):
        model = start({"model": state}, narrow_config(), batches.copy, path=path).eval()
        assert worst_error(model.backbone(images), source.backbone(images)) < 1e-4
    assert "statistics of 53 layers" in log.text


def random_layer(seed):
    torch.manual_seed(seed)
    conv = Conv2d(4, 6, 3, bias=False, groups=1 + seed % 2, norm=nn.BatchNorm2d(6)).eval()
    conv.weight.mul_(10 ** torch.empty(6, 1, 1, 1).uniform_(-5, 2))
    conv.weight[0] = 0
    conv.norm.weight.normal_()
    conv.norm.bias.normal_()
    return conv, [torch.randn(count, 4, 5 + count, 9) + count for count in (1, 2, 3)]


def assert_statistics_of(conv, batches):
    outputs = [functional.conv2d(batch, conv.weight, groups=conv.groups) for batch in batches]
    values = torch.cat([output.transpose(0, 1).flatten(1) for output in outputs], 1)
    torch.testing.assert_close(conv.norm.running_mean, values.mean(1), rtol=1e-4, atol=1e-7)
    torch.testing.assert_close(conv.norm.running_var, values.var(1, False), rtol=1e-4, atol=0)


@pytest.mark.parametrize("seed", range(10))
def test_algebra_holds_for_random_layers(seed):
    conv, batches = random_layer(seed)
    original = copy.deepcopy(conv)
    assert reestimate([conv.norm], conv, batches) == 6
    assert_statistics_of(conv, batches)
    left_alone = rescale_filters(conv, 2.0)
    assert_statistics_of(conv, batches)

    same = (conv.weight == original.weight).flatten(1).all(1)
    assert same[0] and same.sum() == left_alone
    assert conv.weight[~same].flatten(1).norm(dim=1).tolist() == pytest.approx(
        [2] * (6 - left_alone)
    )
    assert relative_error(conv(batches[0]), original(batches[0])) < 1e-5


@pytest.mark.parametrize("seed", range(5))
def test_fixed_statistics_let_low_variance_filters_be_rescaled(seed):
    conv, batches = random_layer(seed)
    conv.norm.running_var[1:] = 1e-7
    original = copy.deepcopy(conv)
    rescale_filters(conv, 2.0, batch_statistics=False)
    assert conv.weight[1:].flatten(1).norm(dim=1).tolist() == pytest.approx([2] * 5)
    assert relative_error(conv(batches[0]), original(batches[0])) < 1e-5


def calibrate_on_rank(rank, folder):
    meeting = {"init_method": f"file://{folder}/meet", "rank": rank, "world_size": 2}
    with process_group(False, rank, 2, **meeting), torch.no_grad():
        conv, batches = random_layer(0)
        reestimate([conv.norm], conv, batches[rank::2])
    torch.save(conv.state_dict(), folder / f"{rank}.pth")


@pytest.mark.slow
def test_two_ranks_agree_on_the_statistics_of_all_images(tmp_path):
    torch.multiprocessing.spawn(calibrate_on_rank, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pth") for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    conv, batches = random_layer(0)
    conv.load_state_dict(first)
    assert_statistics_of(conv, batches)


@pytest.mark.slow
@pytest.mark.parametrize(("depth", "norm"), [(18, "FrozenBN"), (18, "BN"), (50, "BN")])
def test_rescaling_real_filters_keeps_the_function(
    depth, norm, timm_resnet, images, record_property
):
    state, cfg = timm_resnet(depth).state_dict(), config(depth, {"MODEL.RESNETS.NORM": norm})
    plain, scaled = (start(state, cfg, filter_norm=size).backbone.bottom_up for size in (0, 1))
    assert isinstance(scaled.stem.conv1.norm, FrozenBatchNorm2d) == (norm == "FrozenBN")

    norms = torch.cat([conv.weight.flatten(1).norm(dim=1) for conv in layers(scaled)])
    assert ((norms - 1).abs() < 1e-5).float().mean() > 0.95
    evaluating = worst_error(scaled.eval()(images), plain.eval()(images))
    training = worst_error(scaled.train()(images), plain.train()(images))
    record_property("error", (evaluating, training))
    assert evaluating < 1e-4
    assert training < 1e-2
