"""Each rule that chooses the model, on plain facts."""

import pytest

from .support import config_for, labels


@pytest.mark.parametrize(
    "box, options, depth",
    [
        (12, {}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "frozen"}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "finetune", "SOLVER.FROZEN_ITERS": 100}, 50),
        (12, {"MODEL.TRANSFER.METHOD": "finetune"}, 18),
        (48, {"MODEL.TRANSFER.METHOD": "finetune"}, 50),
        (48, {"INPUT.TILE": 320}, 18),
        (48, {"MODEL.KEYPOINT_ON": True}, 18),
    ],
)
def test_a_cpu_takes_a_resnet_50_only_if_frozen_or_with_light_heads(box, options, depth):
    assert depth == config_for(labels(box=(box, box)), options).MODEL.RESNETS.DEPTH


@pytest.mark.parametrize("size, finest", [(320, "p2"), (640, "p3")])
def test_a_size_that_leaves_the_objects_small_keeps_the_finest_level(size, finest):
    cfg = config_for(labels((800, 800), (26, 26)), {"INPUT.MIN_SIZE_TEST": size})
    assert cfg.MODEL.RPN.IN_FEATURES[0] == finest


@pytest.mark.parametrize(
    "images, steps, frozen_steps",
    [(100, 1099, 0), (100, 1100, 800), (2500, 5350, 0), (2500, 6249, 0), (2500, 6250, 5000)],
)
def test_a_second_phase_needs_300_steps_and_2_epochs(images, steps, frozen_steps):
    cfg = config_for(labels(images=images), {"SOLVER.MAX_ITER": steps})
    method = "rep_adapter" if frozen_steps else "frozen"
    assert (method, frozen_steps) == (cfg.MODEL.TRANSFER.METHOD, cfg.SOLVER.FROZEN_ITERS)
