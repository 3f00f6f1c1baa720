"""A mistake is refused, by its key, before the folder is made. A bug is not hidden."""

import pytest
from detectron2.config import get_cfg
from detectron2.engine import HookBase

import repadapter_d2
from repadapter_d2.cli import main
from repadapter_d2.config.validate import check_ranges
from repadapter_d2.engine import load_config
from repadapter_d2.engine.solver import Solver

from ..support import CONFIG, ROOT, TINY, train_arguments

MISTAKES = """
INPUT.MAX_SIZE_TEST 0, INPUT.RANDOM_FLIP True, DATALOADER.NUM_WORKERS -1, MODEL.FPN.NORM foo,
SEED 99999999999, SOLVER.WEIGHT_DECAY -1, MODEL.ROI_HEADS.SCORE_THRESH_TEST 50,
MODEL.PIXEL_STD [0,0,0], DATASETS.CLASSES ['disc','disc','square','star','triangle'],
DATASETS.CLASSES [1,2], MODEL.PIXEL_MEAN [1,2], MODEL.PIXEL_MEAN ['a','b','c'], SOLVER.MOMENTUM 9,
SOLVER.BASE_LR 1e999, SOLVER.BASE_LR 0, SOLVER.LR_SCHEDULER_NAME Cosine, SOLVER.WARMUP_METHOD foo,
SOLVER.WEIGHT_DECAY_BIAS foo, SOLVER.MAX_ITER -5, SOLVER.IMS_PER_BATCH 0, INPUT.MIN_SIZE_TRAIN (),
INPUT.MIN_SIZE_TRAIN_SAMPLING range, INPUT.FORMAT foo, MODEL.ANCHOR_GENERATOR.SIZES [[8],[16]],
MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS [[0]], MODEL.RPN.IN_FEATURES ['p9'], MODEL.ROI_HEADS.NAME foo,
MODEL.ROI_BOX_HEAD.POOLER_TYPE foo, MODEL.RPN.BBOX_REG_LOSS_TYPE foo, MODEL.FPN.FUSE_TYPE max,
MODEL.ROI_HEADS.POSITIVE_FRACTION 2, MODEL.ROI_HEADS.NMS_THRESH_TEST 50, TEST.EVAL_PERIOD -1,
TEST.DETECTIONS_PER_IMAGE 0, MODEL.BACKBONE.FREEZE_AT 9, DATALOADER.SAMPLER_TRAIN foo,
MODEL.RESNETS.OUT_FEATURES ['res9'], MODEL.TRANSFER.FILTER_NORM -1, MODEL.DEVICE gpu
"""


@pytest.mark.slow
@pytest.mark.parametrize("mistake", MISTAKES.strip().replace("\n", " ").split(", "))
def test_a_mistake(scenes, tmp_path, capsys, mistake):
    key, value = mistake.split()
    assert main(train_arguments(scenes, tmp_path / "run", {key: value})) == 2
    assert key in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_two_mistakes_at_once(scenes, tmp_path):
    options = {"MODEL.FPN.NORM": "foo", "INPUT.RANDOM_FLIP": "yes"}
    with pytest.raises(
        repadapter_d2.UserError, match=r"(?s)(?=.*INPUT\.RANDOM_FLIP)(?=.*MODEL\.FPN\.NORM)"
    ):
        repadapter_d2.train(CONFIG, scenes, tmp_path / "run", TINY | options)


def test_a_failed_dry_run_names_its_error_and_keeps_it_as_the_cause(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(Solver, "__init__", lambda *_: 1 / 0)
    with pytest.raises(repadapter_d2.UserError, match="ZeroDivisionError") as refusal:
        repadapter_d2.train(CONFIG, scenes, tmp_path / "run", TINY)
    assert isinstance(refusal.value.__cause__, ZeroDivisionError)
    with pytest.raises(ZeroDivisionError):  # With no key of the user's to blame, it is a bug.
        repadapter_d2.train(CONFIG, scenes, tmp_path / "run", {"MODEL.WEIGHTS": ""})


def test_a_bug_during_training_is_in_the_log(scenes, tmp_path):
    class Faulty(HookBase):
        def after_step(self):
            raise KeyError("a bug")

    with pytest.raises(KeyError):
        repadapter_d2.train(CONFIG, scenes, tmp_path, TINY, hooks=[Faulty()])
    assert 'raise KeyError("a bug")' in (tmp_path / "log.txt").read_text()


@pytest.mark.parametrize("path", sorted((ROOT / "configs").rglob("*.yaml")), ids=lambda p: p.name)
def test_a_packaged_config_loads_in_stock_fashion_and_is_in_range(path):
    cfg = get_cfg()
    repadapter_d2.add_repadapter_config(cfg)
    cfg.merge_from_file(str(path))
    assert cfg.SOLVER == load_config(path).SOLVER
    check_ranges(cfg)
