"""Which network is taken from a file, and which files are refused."""

import random

import pytest
import torch
from torchvision.models.resnet import BasicBlock, ResNet

from repadapter_d2 import UserError
from repadapter_d2.pretrained.backbone import check_backbone
from repadapter_d2.pretrained.reading import read_file
from repadapter_d2.pretrained.weights import find_weights

from .layouts import decoy, detectron2_names, renamed, under
from .support import config


@pytest.fixture(scope="module")
def state(timm_resnet):
    return dict(timm_resnet(18).state_dict())


def find(content, key=""):
    return find_weights(content, "start.pth", config(18, {"MODEL.WEIGHTS_KEY": key}))


def test_trunk_is_found_under_any_prefix_and_container(state):
    generator = random.Random(0)
    words = ["module", "backbone", "0", "body", "_orig_mod", "encoder", "stem", "layer", "a b"]
    small = {name: tensor.flatten()[:2] for name, tensor in state.items()}
    expected = renamed(small, detectron2_names)
    for _ in range(40):
        prefix = "".join(f"{word}." for word in generator.choices(words, k=generator.randrange(4)))
        if prefix.endswith("stem."):  # That would be Detectron2's `stem.conv1`.
            continue
        content = under(prefix, generator.choice([small, expected]))
        for word in generator.choices(words, k=generator.randrange(3)):
            content = generator.choice([{word: content, 1: None}, [5, content]])
        torch.testing.assert_close(find(content).backbone, expected, rtol=0, atol=0)


def test_pickled_module_and_half_precision_are_read(tmp_path):
    model = ResNet(BasicBlock, [1, 1, 1, 1]).half()
    torch.save(model, tmp_path / "whole.pt")
    backbone = find(read_file(tmp_path / "whole.pt")).backbone
    expected = renamed(model.float().state_dict(), detectron2_names)
    torch.testing.assert_close(backbone, expected, rtol=0, atol=0)


def test_container_that_holds_itself_is_read(state):
    content = {"model": state}
    content["owner"] = content
    assert "ResNet-18 from start.pth (torchvision names under model)" in find(content).description


def test_ambiguity_lists_the_candidates_and_a_key_chooses(state):
    content = {"model": under("module.", state), "model_ema": under("module.", decoy(state))}
    with pytest.raises(
        UserError, match=r"WEIGHTS_KEY to one of: model\.module, model_ema\.module$"
    ):
        find(content)
    for key, sign in [("model", 1), ("model_ema", -1), ("model_ema.module", -1)]:
        assert find(content, key).backbone["stem.conv1.weight"].equal(sign * state["conv1.weight"])
    with pytest.raises(UserError, match=r"'ema' matches no ResNet.*model_ema\.module"):
        find(content, "ema")


def test_a_key_overrides_the_preference_and_can_name_the_top_level(state):
    stem = state["conv1.weight"]
    content = {"student": decoy(state), "teacher": state}
    assert find(content, "student").backbone["stem.conv1.weight"].equal(-stem)
    assert find(state | {"ema": decoy(state)}, ".").backbone["stem.conv1.weight"].equal(stem)


@pytest.mark.parametrize(
    ("dropped", "cause"),
    [
        ("layer3.", r"\[2, 2, 0, 2\] blocks.*it has no res4"),
        ("layer4.", "it has no res5"),
        ("layer2.1.", r"ResNet-16.*10 missing, such as res3\.1\.conv1\.weight"),
        ("layer1.0.bn2.running_var", r"1 missing, such as res2\.0\.conv2\.norm\.running_var"),
    ],
)
def test_partial_trunk_is_refused(dropped, cause, state):
    partial = {name: tensor for name, tensor in state.items() if not name.startswith(dropped)}
    # The complete second network must not be taken in its place.
    weights = find({"encoder_q": partial, "encoder_k": state})
    with pytest.raises(UserError, match=rf"start\.pth.*{cause}"):
        check_backbone(weights, config(18))


@pytest.mark.slow
@pytest.mark.parametrize(("found", "configured"), [(18, 34), (18, 50), (50, 18), (50, 101)])
def test_another_depth_is_refused(found, configured, timm_resnet):
    with pytest.raises(UserError, match=f"holds ResNet-{found}.*DEPTH {configured}"):
        check_backbone(find(timm_resnet(found).state_dict()), config(configured))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"layer1.0.se.fc1.weight": torch.ones(4)}, r"1 unknown, such as res2\.0\.se\.fc1"),
        ({"conv1.weight": torch.ones(64, 1, 7, 7)}, r"\[64, 1, 7, 7\] instead of \[64, 3, 7, 7\]"),
        ({"bn1.bias": torch.full([64], torch.nan)}, r"damaged: stem\.conv1\.norm\.bias"),
        ({"bn1.running_var": -torch.ones(64)}, r"damaged: stem\.conv1\.norm\.running_var"),
    ],
)
def test_variant_or_damaged_backbone_is_refused(change, cause, state):
    with pytest.raises(UserError, match=cause):
        check_backbone(find(state | change), config(18))


def test_group_norm_is_refused(state):
    with pytest.raises(UserError, match="GroupNorm"):
        find({name: tensor for name, tensor in state.items() if "running" not in name})


@pytest.mark.parametrize("key", ["res2.0.conv1.tuned.weight", "stem.conv1.lora.a", "res3.1.flow.m"])
def test_adapter_tensors_are_refused_not_dropped(key, state):
    backbone = renamed(state, detectron2_names) | {key: torch.ones(1)}
    with pytest.raises(UserError, match=f"adapter tensors such as {key}"):
        find({"model": under("backbone.bottom_up.", backbone)})


@pytest.mark.parametrize("content", [None, 3, {}, {"patch_embed.weight": torch.ones(1)}])
def test_file_without_a_resnet_is_refused(content):
    with pytest.raises(UserError, match=r"start\.pth holds no ResNet"):
        find(content)


def test_impossible_resnet_config_is_refused(state):
    with pytest.raises(UserError, match="RES2_OUT_CHANNELS = 64"):
        check_backbone(find(state), config(18, {"MODEL.RESNETS.RES2_OUT_CHANNELS": 256}))
