import copy

import pytest
import timm
import torch
from torch import nn
from torchvision import models

from repadapter_d2 import UserError
from repadapter_d2.layers import RepAdapterConv2d, adapt, merge

from ..support import assert_close, python, randomise_norms

SMALL_VIT = {"img_size": 32, "depth": 2, "num_classes": 5}
# Each model, its head, and how many conv + BN pairs it has.
MODELS = {
    "torchvision ResNet": (lambda: models.resnet18(num_classes=5), "fc", 20),
    "torchvision ResNeXt": (
        lambda: models.ResNet(models.resnet.Bottleneck, [1] * 4, 5, groups=8, width_per_group=2),
        "fc",
        17,
    ),
    "torchvision MobileNetV2": (lambda: models.mobilenet_v2(num_classes=5), "classifier", 52),
    "torchvision ViT": (
        lambda: models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=5),
        "heads",
        0,
    ),
    "timm ResNet": (lambda: timm.create_model("resnet18", num_classes=5), "fc", 20),
    "timm ViT": (lambda: timm.create_model("vit_tiny_patch16_224", **SMALL_VIT), "head", 0),
}


def train_a_little(model, x, steps=3):
    optimizer = torch.optim.AdamW(model.train().parameters(), 1e-3)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).flatten(1).log_softmax(1)[:, 0].mean().neg().backward()
        optimizer.step()
    return model.eval()


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_round_trip(name):
    build, head, pairs = MODELS[name]
    model, x = randomise_norms(build()).double().eval(), torch.randn(4, 3, 32, 32).double()
    for parameter in model.get_submodule(head).parameters():
        nn.init.normal_(parameter)
    pretrained = model(x)
    assert adapt(model, skip=[head]) is model
    assert sum(isinstance(module, RepAdapterConv2d) for module in model.modules()) == pairs
    assert not any(head in key and "zeta" in key for key in model.state_dict())
    assert_close(model(x), pretrained, 1e-10)

    trained = train_a_little(model, x)(x)
    assert (trained - pretrained).abs().max() > 1e-3
    fresh = build().double().eval()
    fresh.load_state_dict(merge(model).state_dict(), strict=True)
    assert_close(fresh(x), trained, 1e-8)
    assert_close(model(x), trained, 1e-8)
    assert [type(m) for m in model.modules()] == [type(m) for m in fresh.modules()]


def test_attention_projections_get_row_factors_over_a_frozen_copy():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0)
    start = layer.self_attn.in_proj_weight.detach().clone()
    train_a_little(adapt(layer), torch.randn(3, 2, 8))
    assert sum(name.endswith("zeta") for name, _ in layer.named_parameters()) == 4
    steps = layer.self_attn.parametrizations.in_proj_weight
    assert torch.equal(steps[0].pretrained, start)
    expected = steps[0].delta.diag() @ start + steps[0].zeta.diag() @ steps.original
    assert_close(layer.self_attn.in_proj_weight, expected, 1e-6)
    assert steps[0].zeta.std() > 0


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = (
            nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(4),
        )

    def forward(self, x):
        return self.norm(self.conv(x if x.sum() > 0 else -x))


def test_an_untraceable_model_takes_named_pairs_and_a_conv_bias():
    model, x = randomise_norms(Branching()).double().eval(), torch.randn(2, 3, 6, 6).double()
    pretrained = model(x)
    with pytest.raises(UserError, match="pairs="):
        adapt(model)
    assert_close(adapt(model, pairs=[("conv", "norm")])(x), pretrained, 1e-12)
    trained = train_a_little(model, x)(x)
    assert_close(merge(model)(x), trained, 1e-12)


def test_a_convolution_with_a_second_user_is_not_paired():
    class Tapped(Branching):
        def forward(self, x):
            z = self.conv(x)
            return self.norm(z) + z

    model, x = randomise_norms(Tapped()).eval(), torch.randn(2, 3, 6, 6)
    pretrained = model(x)
    assert_close(adapt(model)(x), pretrained, 1e-6)


def test_merging_a_copy_leaves_the_model_trainable():
    model, x = adapt(nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))), torch.randn(5, 3)
    snapshot = merge(copy.deepcopy(model))
    assert_close(snapshot(x), model(x), 1e-6)
    assert not torch.allclose(train_a_little(model, x)(x), snapshot(x))


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = model[0].weight
    assert adapt(model)[1].weight is model[0].weight


@pytest.mark.parametrize(
    ("options", "message"),
    [({"skip": ["head"]}, "no submodule 'head'"), ({"pairs": [("norm", "conv")]}, "is not an")],
)
def test_wrong_names_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        adapt(Branching(), **{"pairs": [], **options})


def test_adapting_twice_is_refused():
    with pytest.raises(UserError, match="already"):
        adapt(adapt(nn.Linear(2, 2)))


@pytest.mark.slow
def test_imports_with_only_torch():
    blocked = ["detectron2", "fvcore", "torchvision", "PIL", "yaml", "matplotlib", "safetensors"]
    script = f"""
import sys
sys.modules.update(dict.fromkeys({blocked}))
import torch
from repadapter_d2.layers import adapt, merge
print(type(merge(adapt(torch.nn.Linear(2, 2)))).__name__)
"""
    assert python("-c", script).stdout.strip() == "Linear"


def test_a_layer_with_two_names_is_adapted_under_both():
    class Aliased(Branching):
        def __init__(self):
            super().__init__()
            self.features = nn.Sequential(self.conv, self.norm)

        def forward(self, x):
            return self.features(x)

    model, x = adapt(Aliased().double()), torch.randn(2, 3, 6, 6).double()
    assert isinstance(model.features[0], RepAdapterConv2d)
    trained = train_a_little(model, x)(x)
    assert_close(merge(model)(x), trained, 1e-12)
    assert model.features[0] is model.conv
