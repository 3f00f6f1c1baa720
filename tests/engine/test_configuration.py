import random

import pytest

from repadapter_d2 import UserError
from repadapter_d2.config.defaults import default_config
from repadapter_d2.config.inherit import inherit_saved_config
from repadapter_d2.config.load import read_user_config
from repadapter_d2.config.nodes import flatten
from repadapter_d2.config.scaling import scaled_to_devices
from repadapter_d2.config.schedule import with_length
from repadapter_d2.config.validate import check_ranges
from repadapter_d2.engine import load_config

from ..support import CONFIG, ROOT, words

VOC = "PascalVOC-Detection/faster_rcnn_R_50_FPN.yaml"
CITYSCAPES = "Cityscapes/mask_rcnn_R_50_FPN.yaml"
COCO = "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml"


@pytest.mark.parametrize(
    ("key", "typed", "expected"),
    [
        ("SOLVER.BASE_LR", "1", 1.0),
        ("SOLVER.BASE_LR", "1e-3", 0.001),
        ("OUTPUT_DIR", "2024", "2024"),
        ("MODEL.MASK_ON", "false", False),
        ("INPUT.MIN_SIZE_TRAIN", "256", (256,)),
        ("SOLVER.STEPS", "[1, 2]", (1, 2)),
        ("SOLVER.STEPS", "()", ()),
        ("SOLVER.WEIGHT_DECAY_BIAS", "0.1", 0.1),
    ],
)
def test_values_as_people_type_them(key, typed, expected):
    actual = dict(flatten(load_config(CONFIG, [key, typed])))[key]
    assert (actual, type(actual)) == (expected, type(expected))


@pytest.mark.parametrize("seed", range(5))
def test_any_default_survives_being_typed(seed):
    defaults = dict(random.Random(seed).sample(list(flatten(default_config())), 60))
    loaded = dict(flatten(load_config(CONFIG, words(defaults))))
    assert {key: loaded[key] for key in defaults} == defaults


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["SOLVER.MAXITER", "5"], "Did you mean SOLVER.MAX_ITER"),
        (["SOLVER.MAX_ITER", "many"], "SOLVER.MAX_ITER to 'many'"),
        (["SOLVER.MAX_ITER"], "KEY VALUE pairs"),
    ],
)
def test_bad_overrides_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config(CONFIG, overrides)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "- a list",
        "SOLVER: {BASE_LR: [}",
        "_BASE_: absent.yaml",
        "_BASE_: mine.yaml",
        "SOLVER: 3",
    ],
)
def test_a_bad_file_is_named(tmp_path, text):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(UserError, match=r"mine\.yaml"):
        load_config(tmp_path / "mine.yaml")


def test_a_config_runs_no_code(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "mine.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(UserError, match=r"mine\.yaml"):
        load_config(tmp_path / "mine.yaml")
    assert not marker.exists()


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "mine.yaml").write_bytes(b"\xef\xbb\xbfSOLVER:\r\n  BASE_LR: 3e-4\r\n")
    assert load_config(tmp_path / "mine.yaml").SOLVER.BASE_LR == 0.0003


@pytest.mark.parametrize(
    ("name", "rate", "drops", "steps"),
    [
        (VOC, 0.02 / 8, (144_000, 176_000), 192_000),
        (CITYSCAPES, 0.01 / 4, (72_000,), 96_000),
        (COCO, 0.02 / 8, (480_000, 640_000), 720_000),
    ],
)
def test_the_papers_recipes_keep_two_images_on_one_device(name, rate, drops, steps):
    cfg = scaled_to_devices(load_config(name), 1)
    solver = cfg.SOLVER
    actual = (solver.IMS_PER_BATCH, solver.BASE_LR, solver.STEPS, solver.MAX_ITER)
    assert actual == (2, rate, drops, steps)
    assert (cfg.MODEL.RESNETS.NORM, cfg.MODEL.BACKBONE.FREEZE_AT) == ("BN", 0)


def test_a_batch_that_would_scale_to_nothing_is_refused():
    with pytest.raises(UserError, match="REFERENCE_WORLD_SIZE 0"):
        scaled_to_devices(load_config(COCO, ["SOLVER.IMS_PER_BATCH", "2"]), 1)


@pytest.mark.parametrize(("images", "steps"), [(10, 300), (1001, 2503)])
def test_the_schedule_follows_the_data(images, steps):
    solver = {"SOLVER.EPOCHS": 5, "SOLVER.MIN_ITER": 300, "SOLVER.IMS_PER_BATCH": 2}
    cfg = load_config(CONFIG, words(solver))
    cfg = with_length(cfg, read_user_config(CONFIG, solver), images)
    assert steps == cfg.SOLVER.MAX_ITER


def test_every_key_is_in_the_manual():
    from detectron2.config import get_cfg

    manual = (ROOT / "docs/config.md").read_text()
    ours = dict(flatten(default_config())).keys() - dict(flatten(get_cfg())).keys()
    assert [key for key in ours if key.removeprefix("MODEL.TRANSFER.") not in manual] == []


def test_a_runs_config_moves_to_another_machine_and_dataset(tmp_path):
    (tmp_path / "last_checkpoint").touch()
    datasets = "{DIR: /old, VAL_ANNOTATIONS: /old/val.json, CLASSES: [a], HOLDOUT: 0.3}"
    (tmp_path / "config.yaml").write_text(
        f"MODEL: {{DEVICE: cuda, NEWER: 1}}\nDATASETS: {datasets}"
    )
    same, other = (load_config(tmp_path / "config.yaml", data=data) for data in ("/old", "/new"))
    assert (None, str(tmp_path)) == (same.MODEL.DEVICE, same.OUTPUT_DIR)
    assert (same.DATASETS.VAL_ANNOTATIONS, same.DATASETS.CLASSES) == ("/old/val.json", ["a"])
    data = other.DATASETS
    assert (data.DIR, data.VAL_ANNOTATIONS, data.CLASSES, data.HOLDOUT) == ("/new", "", [], 0.3)


def test_inheriting_a_runs_data_keeps_typed_keys():
    user = read_user_config(CONFIG, {"DATASETS.EVAL_SPLIT": "test"})
    cfg = inherit_saved_config(user, load_config(CONFIG, data="/old"))
    assert (cfg.DATASETS.DIR, cfg.DATASETS.EVAL_SPLIT) == ("/old", "test")


def test_a_length_that_minutes_chose_stays_on_resume_and_a_focal_gamma_may_exceed_1():
    user = read_user_config(CONFIG, {"SOLVER.MAX_ITER": 0, "MODEL.RETINANET.FOCAL_LOSS_GAMMA": 3})
    cfg = inherit_saved_config(user, load_config(CONFIG, ["SOLVER.MAX_ITER", 77]))
    check_ranges(cfg)
    assert cfg.SOLVER.MAX_ITER == 77
