"""Frozen layers that run apart from the model, and the cache of their features."""

import json
import random

import onnxruntime
import pytest
import torch
from detectron2.engine import HookBase
from detectron2.structures import ImageList
from detectron2.utils.events import EventStorage
from onnxruntime import quantization

import repadapter_d2
from repadapter_d2.config.load import read_user_config
from repadapter_d2.data.loader.batches import Batches
from repadapter_d2.data.loader.mapper import Mapper
from repadapter_d2.engine import checkpointing
from repadapter_d2.engine.feature_cache import FeatureCache
from repadapter_d2.engine.trainer import Trainer
from repadapter_d2.modeling import frozen_layers
from repadapter_d2.modeling.builders import find_resnet
from repadapter_d2.modeling.detector import build_detector
from repadapter_d2.modeling.feature_inputs import Features, padded_batch
from repadapter_d2.modeling.frozen_layers import FrozenLayers
from repadapter_d2.planner.plan import plan_new_run
from repadapter_d2.predict.model import InferenceModel
from repadapter_d2.utils.seeds import reseed

from ..support import CONFIG, TINY, assert_close, load, randomise_norms

CACHED = TINY | {
    "MODEL.RESNETS.NORM": "FrozenBN",
    "MODEL.BACKBONE.FREEZE_AT": 3,
    "SOLVER.MAX_ITER": 8,
    "SOLVER.FROZEN_ITERS": 8,
    "SOLVER.FEATURE_CACHE_MB": 16,
}
BASIC_BLOCKS = {"MODEL.RESNETS.DEPTH": 18, "MODEL.RESNETS.RES2_OUT_CHANNELS": 64}
RESNETS = {
    "bottleneck": {},
    "basic": BASIC_BLOCKS | {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64},
    "grouped": {"MODEL.RESNETS.NUM_GROUPS": 2, "MODEL.RESNETS.STRIDE_IN_1X1": False},
}


def plan(scenes, options=None, config=CONFIG, augmentations=()):
    user = read_user_config(config, CACHED | (options or {}), scenes)
    return plan_new_run(user, augmentations=augmentations)


def model_and_images(scenes, options=None, config=CONFIG):
    cfg = plan(scenes, options, config).cfg
    return cfg, randomise_norms(build_detector(cfg)), Batches(cfg).plain_images(12)


@pytest.mark.parametrize("stages", [None, 1, 2])
@pytest.mark.parametrize("config", [CONFIG, "custom/retinanet_R_18_FPN.yaml"])
def test_a_detector_makes_the_same_of_features_as_of_pixels(scenes, config, stages):
    cfg, model, images = model_and_images(scenes, config=config)
    layers, images = FrozenLayers(model, cfg, stages), [x[:, :50] for x in images[:2]]
    from_pixels = model.preprocess_image([{"image": image} for image in images])
    from_features = model.preprocess_image([layers(image) for image in images])
    assert from_features.image_sizes == [(50, 64)] * 2
    actual, expected = model.backbone(from_features.tensor), model.backbone(from_pixels.tensor)
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], 1e-4)


def quantised_by_onnxruntime(resnet, pixels, folder):
    """A function that gives the features by onnxruntime's own static quantisation."""

    class Reader(quantization.CalibrationDataReader):
        inputs = iter([{"x": pixels.numpy()}])

        def get_next(self):
            return next(self.inputs, None)

    source, target = folder / "float.onnx", folder / "int8.onnx"
    torch.onnx.export(resnet, (pixels,), source, input_names=["x"], dynamo=False)
    settings = {"per_channel": True, "reduce_range": True}
    settings["activation_type"] = quantization.QuantType.QUInt8
    quantization.quantize_static(source, target, Reader(), **settings)
    session = onnxruntime.InferenceSession(target)
    return lambda x: map(torch.from_numpy, session.run(None, {"x": x.numpy()}))


@pytest.mark.slow
@pytest.mark.parametrize("kind", RESNETS)
def test_int8_errs_less_on_other_images_than_onnxruntimes_own(scenes, tmp_path, kind):
    cfg, model, images = model_and_images(scenes, RESNETS[kind])
    pixels = model.preprocess_image([{"image": image} for image in images]).tensor
    layers = FrozenLayers(model, cfg)
    rival = quantised_by_onnxruntime(layers.resnet, pixels[:6], tmp_path)(pixels[6:])
    layers.try_int8(images[:6], threads=1)
    assert layers.is_int8
    ours = model.preprocess_image([layers(image) for image in images[6:]]).tensor
    exact = find_resnet(model)[1](pixels[6:]).values()

    def error(features):
        # Over all stages: res5 has so few pixels here that its ranges get a wide, coarse margin.
        return sum(x.dist(y) / y.norm() for x, y in zip(features, exact, strict=True))

    assert error(ours.values()) < error(rival)


def test_a_resnet_that_int8_would_spoil_stays_in_floating_point(scenes, monkeypatch):
    monkeypatch.setattr(frozen_layers, "MAX_INT8_ERROR", 1e-3)
    cfg, model, images = model_and_images(scenes)
    layers = FrozenLayers(model, cfg, rounded=True)
    layers.try_int8(images[:2], threads=1)
    assert not layers.is_int8
    actual = model.preprocess_image([layers(images[0])]).tensor
    pixels = model.preprocess_image([{"image": images[0]}]).tensor
    for name, expected in find_resnet(model)[1](pixels).items():
        assert_close(actual[name], expected, 0.51 / 255)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_features_of_different_sizes_are_padded_with_zeros(device, dtype):
    images = [torch.rand(5, 3, 6, device=device), torch.rand(5, 4, 2, device=device)]
    with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
        batch = padded_batch([Features.in_8_bits(image) for image in images], images[0])
    expected = ImageList.from_tensors(images).tensor
    assert batch.dtype == dtype and batch.is_contiguous(memory_format=torch.channels_last)
    assert not batch[expected == 0].any()
    rounding = 0.5 / 255 + 2 * torch.finfo(dtype).eps
    torch.testing.assert_close(batch.float(), expected, rtol=0, atol=rounding)


def test_a_view_loads_what_the_mapper_gives_and_its_key_says_which(scenes):
    options = {"INPUT.VERTICAL_FLIP": True, "INPUT.QUARTER_TURNS": True}
    cfg = plan(scenes, options | {"INPUT.MIN_SIZE_TRAIN": (48, 64)}).cfg
    mapper, records, keys = Mapper(cfg), Batches(cfg).records, {}
    for seed in range(150):
        index = random.Random(seed).randrange(2)
        reseed(seed)
        view = mapper.view(records[index], index)
        reseed(seed)
        expected, actual = mapper(records[index]), view["load"]()
        assert torch.equal(actual["image"], expected["image"])
        for field in ("gt_boxes", "gt_masks"):
            assert torch.equal(*(x["instances"].get(field).tensor for x in (actual, expected)))
        assert keys.setdefault(expected["image"].numpy().tobytes(), view["view"]) == view["view"]
    assert len(set(keys.values())) == len(keys) > 24


def run_steps(trainer, steps):
    with trainer.data.stream("training") as trainer.batches, EventStorage() as trainer.storage:
        for trainer.iter in range(steps):
            trainer.run_step()
    return trainer


@pytest.mark.parametrize("frozen_steps", [8, 0])
def test_a_cached_step_reads_no_pixels(scenes, monkeypatch, frozen_steps):
    reads, read = [], Mapper.read
    monkeypatch.setattr(Mapper, "read", lambda *arguments: reads.append(1) or read(*arguments))
    options = {"DATASETS.MAX_TRAIN_IMAGES": 2, "INPUT.RANDOM_FLIP": "none"}
    trainer = Trainer(plan(scenes, options | {"SOLVER.FROZEN_ITERS": frozen_steps}))
    trainer.feature_cache_at(0)
    reads.clear()
    run_steps(trainer, 3)
    assert len(reads) == trainer.feature_cache.cache.computed == 2


def test_jittered_images_are_not_cached(scenes):
    options = {"SOLVER.FROZEN_ITERS": 0, "INPUT.COLOR_JITTER": 0.2}
    cache = run_steps(Trainer(plan(scenes, options)), 2).feature_cache.cache
    assert (cache.computed, cache.results) == (4, {})


@pytest.mark.slow
def test_no_result_depends_on_the_cache_the_workers_or_the_threads_of_int8(scenes):
    def weights(options, free_bytes=None, at_once=1):
        trainer = Trainer(plan(scenes, {"DATASETS.MAX_TRAIN_IMAGES": 2} | options))
        cache = trainer.feature_cache_at(0).cache
        cache.free_bytes, cache.at_once = free_bytes or cache.free_bytes, at_once
        return run_steps(trainer, 6).model.state_dict()

    expected = weights({})
    for other in (weights({}, 1), weights({}, at_once=2), weights({"DATALOADER.NUM_WORKERS": 1})):
        torch.testing.assert_close(other, expected, rtol=0, atol=0)


class Forget(HookBase):
    def after_step(self):
        if self.trainer.iter == 2:
            self.trainer.model.roi_heads.box_predictor.cls_score.bias.data[-1] = 30


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [[], [Forget()]], ids=["steady", "last is worst"])
def test_validation_reuses_features_and_the_final_score_is_the_deployed_models(
    scenes, trained, tmp_path, monkeypatch, hooks
):
    # Without its record of a run, the weights are not validated at step 0.
    torch.save({"model": load(trained / "merged_best/model.pth")["model"]}, tmp_path / "start.pth")
    options = {key: CACHED[key] for key in CACHED if CACHED[key] != TINY.get(key)}
    options |= {"MODEL.WEIGHTS": tmp_path / "start.pth", "SOLVER.BASE_LR": 1e-30}
    options |= {"SOLVER.MAX_ITER": 3, "TEST.EVAL_PERIOD": 1, "SOLVER.IMS_PER_BATCH": 2}
    computed, evaluate_model, compute = [], checkpointing.evaluate_model, FeatureCache.compute

    scores = []

    def counting(cfg, model, *arguments):
        computed.append(0)
        with monkeypatch.context() as patch:
            patch.setattr(FeatureCache, "compute", lambda *x: computed.append(1) or compute(*x))
            results = evaluate_model(cfg, model, *arguments)
        # Now, since each validation follows a recalibration of BN on other images.
        exact = evaluate_model(cfg, InferenceModel(model.model, cfg), *arguments)
        scores.append([each[0].scores["segm"]["AP"] for each in (results, exact)])
        return results

    monkeypatch.setattr(checkpointing, "evaluate_model", counting)
    run = repadapter_d2.train(
        trained / "config.yaml", scenes, tmp_path / "run", options, hooks=hooks
    )
    assert computed[:9] == [0, *[1] * 6, 0, 0] and not any(computed[9:])
    best = run.summary["best"]
    assert best["AP"] == pytest.approx(run.evaluate()["segm"]["AP"], abs=1e-3) and best["AP"] > 0
    assert best["step"] < 3 or not hooks
    lines = map(json.loads, (run.path / "metrics.json").read_text().splitlines())
    first = next(line["segm/AP"] for line in lines if "segm/AP" in line)
    from_cache, deployed = scores[0]
    assert first == from_cache == pytest.approx(deployed, rel=0.25) and deployed > 0
