"""Every ResNet model of Detectron2's zoo, under its own trainer and under ours."""

import json
import shutil

import numpy as np
import pytest
import torch
from detectron2.config import LazyConfig, get_cfg, instantiate
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json
from detectron2.engine import DefaultTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_model, build_resnet_backbone
from PIL import Image

import repadapter_d2
from repadapter_d2 import MergeHook, UserError, adapt_resnet, layers, with_pretrained
from repadapter_d2.cli import main
from repadapter_d2.config.load import read_user_config
from repadapter_d2.data.checks.keypoints import mirror_pairs
from repadapter_d2.engine import Interrupted, load_config
from repadapter_d2.evaluation.evaluate import build_evaluator
from repadapter_d2.export.formats import export_model
from repadapter_d2.planner.plan import plan_new_run

from .engine.hooks import Stop
from .support import (
    NARROW,
    ROOT,
    TINY,
    assert_close,
    load,
    python,
    randomise_norms,
    words,
    zoo_file,
)

ZOO = {
    "RetinaNet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "Cascade": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
    "Keypoint": "COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x.yaml",
    "Panoptic": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    "Semantic": "Misc/semantic_R_50_FPN_1x.yaml",
    "C4": "COCO-InstanceSegmentation/mask_rcnn_R_50_C4_1x.yaml",
    "DC5": "COCO-Detection/faster_rcnn_R_50_DC5_1x.yaml",
}
POINTS = ["top_left", "top_right", "middle"]
SMALL = NARROW | {"INPUT.MIN_SIZE_TRAIN": (64,), "INPUT.MASK_FORMAT": "bitmask"}
SMALL |= {"SOLVER.MAX_ITER": 2, "SOLVER.IMS_PER_BATCH": 2, "SOLVER.BASE_LR": 1e-3}
SMALL |= {"SOLVER.WARMUP_ITERS": 0, "MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS": (8,)}
SMALL |= {"MODEL.SEM_SEG_HEAD.CONVS_DIM": 32, "MODEL.ROI_KEYPOINT_HEAD.NUM_KEYPOINTS": 3}
SMALL |= {f"MODEL.{head}.NUM_CLASSES": 4 for head in ("ROI_HEADS", "RETINANET", "SEM_SEG_HEAD")}


@pytest.fixture(scope="module")
def pointed(scenes, tmp_path_factory):
    """The scenes with keypoints, also registered with a map of stuff."""
    folder = shutil.copytree(scenes, tmp_path_factory.mktemp("pointed") / "data")
    for name in ("train.json", "val.json"):
        labels = json.loads((folder / name).read_text())
        for category in labels["categories"]:
            category["keypoints"] = POINTS
        for annotation in labels["annotations"]:
            x, y, w, h = annotation["bbox"]
            annotation["keypoints"] = [x, y, 2, x + w - 1, y, 2, x + w // 2, y + h // 2, 1]
        (folder / name).write_text(json.dumps(labels))
    stuff = folder.parent / "stuff.png"
    Image.fromarray(np.random.default_rng(0).integers(4, size=(64, 64), dtype=np.uint8)).save(stuff)
    records = load_coco_json(str(folder / "train.json"), str(folder / "images"), "pointed")
    DatasetCatalog.register(
        "pointed", lambda: [x | {"sem_seg_file_name": str(stuff)} for x in records]
    )
    MetadataCatalog.get("pointed").set(keypoint_names=POINTS, keypoint_flip_map=[POINTS[:2]])
    yield folder
    # A worker that takes over another's tests can come back to this file, and set this up again.
    DatasetCatalog.remove("pointed")
    MetadataCatalog.remove("pointed")


def zoo_config(name, output, settings=None):
    cfg = get_cfg()
    repadapter_d2.add_repadapter_config(cfg)
    cfg.merge_from_file(zoo_file(ZOO[name]))
    everything = SMALL | {
        "DATASETS.TRAIN": ("pointed",),
        "DATASETS.TEST": (),
        "OUTPUT_DIR": str(output),
    }
    cfg.merge_from_list([word for pair in (everything | (settings or {})).items() for word in pair])
    return cfg


def outputs(model, image):
    """What each head gives for the same features, before any choice among near ties."""
    found = []
    for name, layer in model.named_modules():
        if name.endswith(("objectness_logits", "head.cls_score", "sem_seg_head.predictor")):
            layer.register_forward_hook(lambda _, __, y: found.append(y.clone()))
    result = model.eval()([{"image": image}])[0]
    scores = result["instances"].scores[:3] if "instances" in result else result["sem_seg"]
    return [*found, scores]


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_two_steps_to_a_strictly_loaded_stock_model(pointed, tmp_path, name):
    threshold = {f"MODEL.{head}.SCORE_THRESH_TEST": 0.0 for head in ("ROI_HEADS", "RETINANET")}
    cfg = zoo_config(name, tmp_path, threshold)
    start = randomise_norms(build_resnet_backbone(zoo_config("Cascade", tmp_path), ShapeSpec(3)))
    torch.save(start.state_dict(), tmp_path / "start.pth")
    cfg.MODEL.WEIGHTS, cfg.MODEL.PIXEL_STD = str(tmp_path / "start.pth"), [60.0] * 3
    trainer = DefaultTrainer(with_pretrained(cfg))
    trainer.register_hooks([MergeHook()])
    trainer.resume_or_load(resume=False)
    trainer.train()
    stem = next(m for m in trainer.model.modules() if isinstance(m, layers.RepAdapterConv2d))
    assert stem.weight.equal(start.stem.conv1.weight) and not stem.tuned.weight.equal(stem.weight)

    deployed = get_cfg()
    deployed.merge_from_file(str(tmp_path / "merged/config.yaml"))
    stock = build_model(deployed)
    stock.load_state_dict(load(tmp_path / "merged/model.pth")["model"], strict=True)
    saved = load(tmp_path / "model_final.pth")["model"]
    for key, merged in load(tmp_path / "merged/model.pth")["model"].items():
        assert saved[key].equal(merged)
    image = torch.randint(255, (3, 64, 96)).float()
    with torch.no_grad():
        for actual, expected in zip(
            outputs(stock, image), outputs(trainer.model, image), strict=True
        ):
            assert_close(actual, expected, 1e-3)
    assert json.loads((tmp_path / "merged/classes.json").read_text())[0] == "disc"
    (tmp_path / "config.yaml").write_text(trainer.cfg.dump())
    assert export_model(tmp_path / "model_final.pth") == tmp_path / "merged_final"


def test_a_key_that_the_stock_trainer_ignores_gets_one_warning(pointed, tmp_path, caplog):
    settings = {"SOLVER.OPTIMIZER": "AdamW", "MODEL.TRANSFER.REP_ADAPTER.SHARE": 0.4}
    trainer = DefaultTrainer(with_pretrained(zoo_config("DC5", tmp_path, settings)))
    trainer.register_hooks([MergeHook()])
    trainer.before_train()
    (warning,) = [line for line in caplog.messages if "repadapter train" in line]
    assert "reads SOLVER.OPTIMIZER;" in warning


@pytest.mark.slow
@pytest.mark.parametrize("name", ["RetinaNet", "Cascade", "Keypoint"])
def test_our_trainer_drives_it_from_its_zoo_file(pointed, tmp_path, name, device):
    options = {k: v for k, v in SMALL.items() if "NUM_CLASSES" not in k and "KEYPOINTS" not in k}
    options |= {"MODEL.DEVICE": device, "MODEL.RETINANET.SCORE_THRESH_TEST": 0}
    run = repadapter_d2.train(zoo_file(ZOO[name]), pointed, tmp_path / "run", options)
    image = pointed / "images/val_001.png"
    found = run.predict(image)
    assert len(found) and found.pred_classes.max() < 4
    assert name != "Keypoint" or found.pred_keypoints.shape[1:] == (3, 3)
    assert (
        main(
            [
                "predict",
                str(run.path),
                str(image),
                "--output",
                str(tmp_path / "out"),
                "--threshold",
                "0",
            ]
        )
        == 0
    )
    if name != "Cascade":
        with pytest.raises(UserError, match="Deploy merged/"):
            run.export("onnx")


@pytest.mark.slow
def test_retinanet_resumes_exactly(scenes, tmp_path):
    config, options = "custom/retinanet_R_18_FPN.yaml", TINY
    repadapter_d2.train(config, scenes, tmp_path / "a", options)
    with pytest.raises(Interrupted):
        repadapter_d2.train(config, scenes, tmp_path / "b", options, hooks=[Stop(2)])
    repadapter_d2.train(config, scenes, tmp_path / "b", options, hooks=[Stop()], resume=True)
    a, b = (load(tmp_path / run / "model_final.pth")["model"] for run in "ab")
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["Panoptic", "Semantic"])
def test_our_trainer_points_to_the_hook_before_any_work(tmp_path, name):
    with pytest.raises(UserError, match="MergeHook"):
        repadapter_d2.train(zoo_file(ZOO[name]), tmp_path / "absent", tmp_path / "run")


def test_retinanets_expression_is_read_but_no_other_is_run(tmp_path):
    expected = zoo_config("RetinaNet", tmp_path).MODEL.ANCHOR_GENERATOR.SIZES
    assert expected == load_config(zoo_file(ZOO["RetinaNet"])).MODEL.ANCHOR_GENERATOR.SIZES
    (tmp_path / "mine.yaml").write_text('SEED: !!python/object/apply:eval ["1 + 1"]')
    with pytest.raises(UserError, match="holds code"):
        load_config(tmp_path / "mine.yaml")


def test_a_cpu_gets_a_narrow_keypoint_head_with_no_config(pointed):
    options = {"MODEL.KEYPOINT_ON": True, "MODEL.WEIGHTS": "", "MODEL.DEVICE": "cpu"}
    cfg = plan_new_run(read_user_config(None, options, pointed)).cfg
    assert list(cfg.MODEL.ROI_KEYPOINT_HEAD.CONV_DIMS) == [64] * 4


def test_keypoints_flip_by_their_names_and_score_by_oks(pointed):
    from detectron2.structures import Boxes, Instances

    from repadapter_d2.data.loader.batches import Batches

    from .support import prepare_data, starting_weights

    cfg = load_config("custom/keypoint_rcnn_R_18_FPN.yaml", words(TINY), pointed)
    starting_weights(cfg), prepare_data(cfg)
    with Batches(cfg).stream("training") as batches:
        points = torch.cat(
            [x["instances"].gt_keypoints.tensor for _ in range(6) for x in next(batches)]
        )
    assert (points[:, 0, 0] < points[:, 1, 0]).all()
    for shift, ap in ((0, 100), (9, 0)):
        evaluator = build_evaluator(cfg, cfg.DATASETS.TEST[0])
        for record in DatasetCatalog.get(cfg.DATASETS.TEST[0]):
            truth = {
                k: torch.tensor([x[k] for x in record["annotations"]])
                for k in ("bbox", "keypoints", "category_id")
            }
            found = Instances(
                (64, 64), pred_boxes=Boxes(truth["bbox"]), pred_classes=truth["category_id"]
            )
            found.scores = torch.ones(len(found))
            found.pred_keypoints = truth["keypoints"].view(-1, 3, 3) + shift
            evaluator.process([record], [{"instances": found}])
        assert evaluator.evaluate()["keypoints"]["AP"] == ap


def test_mirror_pairs():
    names = ["LEye", "REye", "hip.l", "hip.r", "leftEar", "rightEar", "tail", "l_1", "r_2", "cleft"]
    assert mirror_pairs(names) == [("LEye", "REye"), ("hip.l", "hip.r"), ("leftEar", "rightEar")]


@pytest.mark.parametrize("norm", ["BN", "FrozenBN", "GN"])
def test_adapt_resnet_keeps_the_function_and_adapt_points_to_it(tmp_path, norm):
    wide = {"MODEL.RESNETS.STEM_OUT_CHANNELS": 32, "MODEL.RESNETS.WIDTH_PER_GROUP": 32}
    wide |= {"MODEL.RESNETS.RES2_OUT_CHANNELS": 32, "MODEL.RESNETS.NORM": norm}
    resnet = randomise_norms(build_resnet_backbone(zoo_config("C4", tmp_path, wide), ShapeSpec(3)))
    x = torch.randn(2, 3, 64, 64).double()
    expected = resnet.double()(x)["res4"]
    with pytest.raises(UserError, match="adapt_resnet"):
        layers.adapt(resnet)
    if norm == "GN":
        with pytest.raises(UserError, match="GroupNorm"):
            adapt_resnet(resnet)
    else:
        assert_close(adapt_resnet(resnet)(x)["res4"], expected, 1e-6)
        assert isinstance(resnet.stem.conv1, layers.RepAdapterConv2d)


@pytest.mark.slow
def test_the_default_trainer_example(scenes, tmp_path):
    options = SMALL | {"MODEL.WEIGHTS": "hf://timm/resnet18.a1_in1k", "MODEL.RESNETS.DEPTH": 18}
    options |= {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64, "MODEL.RESNETS.RES2_OUT_CHANNELS": 64}
    data = (scenes / "train.json", scenes / "images")
    config = zoo_file("COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml")
    python(ROOT / "examples/default_trainer.py", config, *data, *words(options), cwd=tmp_path)
    assert (
        load(tmp_path / "output/merged/model.pth")["repadapter"]["preprocessing"]["format"] == "RGB"
    )
    assert repadapter_d2.Run(tmp_path / "output/merged").classes[0] == "disc"


@pytest.mark.slow
def test_the_lazy_config_example(scenes, tmp_path):
    example, run = ROOT / "examples/lazy_config.py", tmp_path / "output/lazy"
    short = ("train.max_iter=2", "train.short_side=64")
    python(example, scenes / "train.json", scenes / "images", *short, cwd=tmp_path)
    config = tmp_path / "config.py"
    config.write_text(example.read_text().replace("num_classes=80", "num_classes=4"))
    cfg = LazyConfig.load(str(config))
    cfg.model.backbone.bottom_up = cfg.model.backbone.bottom_up.resnet
    for folder in (run / "merged", export_model(run, config_file=config)):
        instantiate(cfg.model).load_state_dict(load(folder / "model.pth")["model"], strict=True)
    assert json.loads((run / "merged/classes.json").read_text())[0] == "disc"
