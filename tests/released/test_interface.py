"""A program written against a release keeps working."""

import inspect
import json
import pkgutil
import shlex
from pathlib import Path

import pytest
import torch
import yaml
from detectron2.config import get_cfg

from repadapter_d2 import add_repadapter_config, data, engine, evaluation, export, pretrained
from repadapter_d2.cli import build_parser
from repadapter_d2.predict import Predictor

from ..support import load, tiny_config

OFFERED = yaml.safe_load(Path(__file__).with_name("offered.yaml").read_text())


@pytest.mark.parametrize(("name", "arguments"), OFFERED["names"].items())
def test_a_name_takes_its_arguments_with_their_defaults(name, arguments):
    offered = pkgutil.resolve_name(name)
    if arguments is None:
        return
    now = {n: p for n, p in inspect.signature(offered).parameters.items() if n != "self"}
    for place, argument in enumerate(arguments):
        key, _, default = argument.lstrip("*").partition("=")
        assert not default or repr(now[key].default) == default
        assert key in now and (argument.startswith("*") or list(now)[place] == key)
    keys = [argument.lstrip("*").partition("=")[0] for argument in arguments]
    inspect.Signature(list(now.values())).bind(**dict.fromkeys(keys))


@pytest.mark.parametrize(("key", "default"), OFFERED["keys"].items())
def test_a_key_keeps_its_default(key, default):
    node = get_cfg()
    add_repadapter_config(node)
    for part in key.split("."):
        node = node[part]
    assert (node, type(node)) == (default, type(default))


@pytest.mark.parametrize(
    "command",
    [
        "train --config-file c --data d --resume --eval-only --num-gpus 2 --num-machines 2 "
        "--machine-rank 1 --dist-url u KEY VALUE",
        *(f"export run --format {name}" for name in ("detectron2", "torchvision", "torchscript")),
        "export run --format onnx --output o --config-file c",
        "predict run a b --output o --threshold 0.3",
        "check d --masks --json",
        "compare KEY VALUE --config-file c --data d --methods a b --seeds 1 --images 2 --output o",
        "demo --output o KEY VALUE",
    ],
)
def test_a_command_takes_its_flags(command):
    args = build_parser().parse_args(shlex.split(command))
    assert args.run.__name__ == command.split()[0]


@pytest.mark.parametrize(
    "name",
    [
        "Base-RCNN-FPN.yaml",
        "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
        "Cityscapes/mask_rcnn_R_50_FPN.yaml",
        "PascalVOC-Detection/faster_rcnn_R_50_FPN.yaml",
        *(f"custom/{name}.yaml" for name in ("Base", "demo")),
        *(f"custom/{m}_rcnn_R_{d}_FPN.yaml" for m in ("faster", "mask") for d in (18, 50)),
    ],
)
def test_a_packaged_config_keeps_its_name(name):
    assert engine.load_config(name).MODEL.BACKBONE.NAME == "build_repadapter_resnet_fpn_backbone"


def test_a_program_that_uses_every_package(scenes, tmp_path):
    cfg, summaries = tiny_config(scenes, tmp_path / "run"), []
    cfg.SOLVER.MAX_ITER = 2
    with engine.console_log():
        engine.launch(lambda: summaries.append(engine.train(cfg)), cuda=False)
    cfg.SOLVER.MAX_ITER = 3
    summary = engine.train(cfg, resume=True)
    assert (summaries[0]["steps"], summary["steps"]) == (2, 3)
    assert engine.evaluate(cfg) == summary["scores"]
    assert "box AP" in evaluation.format_scores(summary["scores"])

    folder = engine.RunFolder(tmp_path / "run")
    assert json.loads(folder.summary.read_text()) == summary
    assert folder.holds_a_run() and folder.last_checkpoint() == folder.final
    assert all(path.exists() for path in (folder.config, folder.metrics, folder.best))
    checkpoint = engine.Checkpoint.load(folder.final)
    assert (checkpoint.step, checkpoint.devices, checkpoint.image.dtype) == (3, 1, torch.uint8)
    model, resolved = checkpoint.detector()
    assert export.write_merged(model, resolved, checkpoint.image, tmp_path / "a") < 1e-4
    export.write_export("detectron2", model, resolved, checkpoint.image, tmp_path / "b")
    merged = export.merged_file(model, resolved)["model"]
    for other in (tmp_path / "a", tmp_path / "b", engine.export(folder.path)):
        torch.testing.assert_close(load(other / "model.pth")["model"], merged, rtol=0, atol=0)
    assert Predictor(folder.path).classes == data.check_folder(scenes, True).classes

    path = pretrained.fetch(str(folder.merged))
    weights = pretrained.find_weights(pretrained.read_file(path), path, cfg)
    pretrained.check_trunk(weights, cfg)
    pretrained.set_preprocessing(cfg, weights)
    assert (data.prepare_data(cfg), cfg.MODEL.ROI_HEADS.NUM_CLASSES) == (24, 4)
    assert pretrained.load_weights(model, weights, cfg, tuple) == []
    assert evaluation.build_evaluator(cfg, cfg.DATASETS.TEST[0]).evaluate()["bbox"]["AP"] == 0
