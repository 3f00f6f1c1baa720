"""The frozen phase, its cache of features, and the switch to Rep-Adapter."""

import random

import onnxruntime
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import HookBase
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from detectron2.structures import ImageList

import repadapter_d2
from repadapter_d2.config.load import read_user_config
from repadapter_d2.engine.frozen_backbone import CompactFeatures, FrozenBackbone, padded_batch
from repadapter_d2.modeling.builders import find_resnet
from repadapter_d2.modeling.detector import build_detector
from repadapter_d2.planner.cost import Timings, TrainingCost
from repadapter_d2.planner.model_rules import (
    LEVELS_FOR_LARGE_OBJECTS,
    LIGHT_HEADS_CONFIG,
)
from repadapter_d2.planner.plan import plan_new_run
from repadapter_d2.runs import load as model_loading
from repadapter_d2.utils.errors import Interrupted, UserError

from ..support import CONFIG, TINY, assert_close, load, randomise_norms
from ..test_planning import write_set

TWO_PHASES = TINY | {
    "MODEL.RESNETS.NORM": "FrozenBN",
    "SOLVER.MAX_ITER": 8,
    "SOLVER.FROZEN_ITERS": 4,
    "SOLVER.FEATURE_CACHE_MB": 16,
    "SOLVER.CLIP_GRADIENTS.ENABLED": True,
    "DATASETS.MAX_TRAIN_IMAGES": 2,
    "INPUT.SCALE_JITTER": 0.2,
}


class Watcher(HookBase):
    """Notes after each step whether the ResNet has changed, and may stop the run."""

    def __init__(self, stop=None):
        self.stop, self.changed = stop, []

    def resnet(self):
        return torch.cat([p.detach().flatten() for p in self.trainer.solver.resnet.parameters()])

    def before_step(self):
        self.before = self.resnet()
        self.trainer.signal_received = 15 * (self.trainer.iter + 1 == self.stop)

    def after_step(self):
        self.changed.append(not torch.equal(self.before, self.resnet()))


@pytest.mark.parametrize("megabytes", [0, 16])
def test_the_frozen_features_are_the_resnets_own(scenes, megabytes):
    options = TWO_PHASES | {"SOLVER.FEATURE_CACHE_MB": megabytes}
    cfg = plan_new_run(read_user_config(CONFIG, options, scenes)).cfg
    resnet = randomise_norms(find_resnet(build_detector(cfg))[1])
    frozen, images = FrozenBackbone(resnet, cfg), torch.randn(2, 3, 64, 96)
    expected = resnet(images)
    for _ in range(2):
        for name, features in frozen.features(images).items():
            assert_close(features, expected[name], 0.51 / 255 if megabytes else 1e-5)
    assert frozen.computed == (2 if megabytes else 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cached_features_of_different_sizes_are_padded_with_zeros(device, dtype):
    first, second = torch.rand(1, 5, 3, 6, device=device), torch.rand(1, 5, 4, 2, device=device)
    cached = [CompactFeatures.of(first), CompactFeatures.of(second)]
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        batch = padded_batch(cached, 4, 6, torch.channels_last)
    expected = ImageList.from_tensors([first[0], second[0]]).tensor
    assert batch.dtype == dtype and batch.is_contiguous(memory_format=torch.channels_last)
    assert not batch[expected == 0].any()
    rounding = 0.5 / 255 + 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(batch.float(), expected, rtol=0, atol=rounding)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 4, 6])
def test_the_resnet_trains_only_after_the_switch_and_resuming_is_exact(scenes, tmp_path, stop):
    watcher = Watcher()
    whole = repadapter_d2.train(CONFIG, scenes, tmp_path / "a", TWO_PHASES, hooks=[watcher])
    assert watcher.changed == [False] * 4 + [True] * 4
    with pytest.raises(Interrupted):
        repadapter_d2.train(CONFIG, scenes, tmp_path / "b", TWO_PHASES, hooks=[Watcher(stop)])
    resumed = repadapter_d2.train(CONFIG, scenes, tmp_path / "b", TWO_PHASES, resume=True)
    first, second = (load(run.path / "merged/model.pth")["model"] for run in (whole, resumed))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_frozen_phase_with_batch_statistics_is_refused(scenes, tmp_path):
    with pytest.raises(UserError, match="FrozenBN"):
        repadapter_d2.train(CONFIG, scenes, tmp_path, TWO_PHASES | {"MODEL.RESNETS.NORM": "BN"})


def test_the_cost_model_counts_the_misses_of_a_simulated_cache():
    rng = random.Random(0)
    for _ in range(30):
        views, epochs, room = rng.choice([1, 2, 8]), rng.randrange(1, 30), rng.randrange(2000)
        cache, misses = set(), 0
        for image in [*range(200)] * epochs:
            key = image, rng.randrange(views)
            misses += key not in cache
            if len(cache) < room:
                cache.add(key)
        cost = TrainingCost(Timings(0, 0, 0, 1, 1), 1, 200, views, room, float("inf"))
        assert cost.seconds(200 * epochs) == pytest.approx(misses, rel=0.1)


@pytest.fixture(scope="module")
def resnet_50(tmp_path_factory):
    """A ResNet-50 at random, in place of the COCO-trained one."""
    folder = tmp_path_factory.mktemp("weights")
    cfg = get_cfg()
    cfg.MODEL.RESNETS.OUT_FEATURES = ["res5"]
    resnet = build_resnet_backbone(cfg, ShapeSpec(channels=3))
    torch.save(resnet.state_dict(), folder / "resnet.pth")
    return folder / "resnet.pth"


@pytest.fixture
def plan(resnet_50, tmp_path, monkeypatch):
    """Plans at 0.2 s a step and 0.2 s for an image's features."""
    fetched = []
    monkeypatch.setattr(model_loading, "fetch", lambda name: fetched.append(name) or resnet_50)
    preprocessing = {
        "INPUT.FORMAT": "RGB",
        "MODEL.PIXEL_MEAN": [0.0] * 3,
        "MODEL.PIXEL_STD": [1.0] * 3,
        "MODEL.RESNETS.STRIDE_IN_1X1": False,
    }

    def plan(minutes, options=None, side=128, box=28, outline=None):
        data = write_set(tmp_path, (side, side), (box, box), outline=outline)
        user = read_user_config(None, preprocessing | (options or {}), data, minutes)
        cfg = plan_new_run(user, lambda _: Timings(0.2, 0.01, 0.1, 0.2, 1000)).cfg
        assert fetched[-1] == "hf://facebook/detr-resnet-50"
        return cfg

    return plan


def test_large_objects_get_light_heads_on_a_frozen_resnet_50(plan):
    cfg = plan(2)
    model = cfg.MODEL
    assert (model.RESNETS.DEPTH, model.TRANSFER.METHOD) == (50, "frozen")
    assert model.RPN.IN_FEATURES == ["p3", "p4", "p5"] and len(model.ANCHOR_GENERATOR.SIZES) == 3
    assert cfg.INPUT.SCALE_JITTER == 0 and 100 < cfg.SOLVER.MAX_ITER * 0.2 < 120


def test_small_objects_get_every_level_on_a_frozen_resnet_50(plan, caplog):
    caplog.set_level("INFO", "repadapter_d2")
    model = plan(2, box=12).MODEL
    assert (model.RESNETS.DEPTH, model.TRANSFER.METHOD) == (50, "frozen")
    assert model.RPN.IN_FEATURES == ["p2", "p3", "p4", "p5", "p6"]
    assert "ResNet-50 with new heads, starting from hf://facebook/detr-resnet-50" in caplog.text


@pytest.mark.parametrize(
    "box, options, levels",
    [
        (63, {}, ["p3", "p4", "p5"]),  # 31.5 px at 192 px
        (65, {}, ["p4", "p5"]),
        (65, {"INPUT.MIN_SIZE_TEST": 128}, ["p3", "p4", "p5"]),  # 22 px
        (65, {"MODEL.MASK_ON": True}, ["p3", "p4", "p5"]),
    ],
)
def test_p3_is_built_only_if_the_objects_need_it(plan, box, options, levels):
    model = plan(
        2, options, side=384, box=box, outline=3 if "MODEL.MASK_ON" in options else 0
    ).MODEL
    assert levels == model.RPN.IN_FEATURES
    assert len(model.ANCHOR_GENERATOR.SIZES) == len(model.FPN.IN_FEATURES) == len(levels)
    assert levels[:-1] == model.ROI_HEADS.IN_FEATURES


@pytest.mark.parametrize("side, size", [(384, 192), (160, 160)])
def test_light_heads_get_192_px_however_short_the_time_but_never_enlarge(plan, side, size):
    assert size == plan(0.1, side=side, box=100).INPUT.MIN_SIZE_TEST


def test_a_long_run_adapts_after_the_frozen_phase(plan):
    cfg = plan(60)
    frozen, total = cfg.SOLVER.FROZEN_ITERS, cfg.SOLVER.MAX_ITER
    assert (cfg.MODEL.TRANSFER.METHOD, frozen, cfg.INPUT.SCALE_JITTER) == ("rep_adapter", 800, 0.2)
    assert 0.9 * 3600 < total * 0.2 + (total - frozen) * 4 * 0.6 < 3600


@pytest.mark.parametrize("method", ["rep_adapter", "finetune", "frozen"])
def test_the_users_method_holds_from_the_first_step_to_the_last(plan, method):
    cfg = plan(60, {"MODEL.TRANSFER.METHOD": method})
    assert (method, 0) == (cfg.MODEL.TRANSFER.METHOD, cfg.SOLVER.FROZEN_ITERS)


def test_the_plan_expects_no_cached_features_under_the_users_jitter(plan):
    cfg = plan(2, {"INPUT.COLOR_JITTER": 0.2})
    assert 100 < cfg.SOLVER.MAX_ITER * (0.2 + 4 * 0.2) < 120


def test_no_second_phase_is_planned_beyond_the_epochs_of_a_tiled_run(plan):
    options = {
        "INPUT.TILE": 64,
        "SOLVER.EPOCHS": 20,
        "MODEL.WEIGHTS": "hf://facebook/detr-resnet-50",
    }
    solver = plan(None, options, side=1280).SOLVER
    assert (solver.MAX_ITER, solver.FROZEN_ITERS) == (20, 0)


@pytest.mark.slow
def test_patience_counts_only_from_the_switch(scenes, tmp_path):
    options = TWO_PHASES | {"SOLVER.BASE_LR": 1e-30, "TEST.EVAL_PERIOD": 1, "SOLVER.PATIENCE": 1}
    options |= {"SOLVER.FROZEN_ITERS": 3, "MODEL.FPN.NORM": "", "MODEL.MASK_ON": False}
    summary = repadapter_d2.train(CONFIG, scenes, tmp_path, options).summary
    assert (summary["best"]["step"], summary["steps"]) == (1, 4)


@pytest.mark.slow
def test_light_heads_without_p3_export_to_onnx(scenes, tmp_path):
    options = TINY | LEVELS_FOR_LARGE_OBJECTS | {"MODEL.ANCHOR_GENERATOR.SIZES": [[16], [32]]}
    options |= {"MODEL.ROI_HEADS.NAME": "CascadeROIHeads", "MODEL.TRANSFER.METHOD": "frozen"}
    options |= {"SOLVER.MAX_ITER": 1, "MODEL.ROI_HEADS.SCORE_THRESH_TEST": 0.0}
    run = repadapter_d2.train(LIGHT_HEADS_CONFIG, scenes, tmp_path, options)
    photo = scenes / "images/val_001.png"
    session = onnxruntime.InferenceSession(run.export("onnx") / "model.onnx")
    image = read_image(photo, "BGR").transpose(2, 0, 1).astype("float32")
    boxes, scores, _ = map(torch.from_numpy, session.run(None, {"image": image}))
    expected = run.predict(photo)[:3]
    assert len(expected) == 3
    torch.testing.assert_close(scores[:3], expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(boxes[:3], expected.pred_boxes.tensor, atol=0.01, rtol=0)
