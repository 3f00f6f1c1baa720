import json
import pickle
import re
import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision
from detectron2.data.detection_utils import read_image
from PIL import Image
from torch.nn.functional import interpolate

from repadapter_d2 import Run, UserError
from repadapter_d2.cli import main
from repadapter_d2.engine import Checkpoint
from repadapter_d2.export.formats import export_model, write_export

from ..support import ROOT, as_cascade, assert_close, load, python, tiny_config, train

STOCK_ONLY = """
import json, sys
sys.modules["repadapter_d2"] = None
import torch
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model

merged, scenes = sys.argv[1:]
cfg = get_cfg()
cfg.merge_from_file(f"{merged}/config.yaml")
model = build_model(cfg).eval()
model.load_state_dict(torch.load(f"{merged}/model.pth", weights_only=True)["model"], strict=True)
labels = {"info": {}, **json.load(open(f"{scenes}/val.json"))}
json.dump(labels, open("val.json", "w"))
register_coco_instances("val", {}, "val.json", f"{scenes}/images")
loader = build_detection_test_loader(cfg, "val", num_workers=0)
scores = inference_on_dataset(model, loader, COCOEvaluator("val", use_fast_impl=False))
torch.save({
    "AP": {task: float(values["AP"]) for task, values in scores.items()},
    "features": model.backbone(torch.load("x.pth")),
    "parameters": sum(parameter.numel() for parameter in model.parameters()),
}, "stock.pth")
"""

PORTABLE_ONLY = """
import json, sys
sys.modules.update(repadapter_d2=None, detectron2=None)
import onnxruntime, torch, torchvision

inside = {"model.json": ""}
script = torch.jit.load("torchscript/model.ts", _extra_files=inside)
session = onnxruntime.InferenceSession("onnx/model.onnx")
recorded = session.get_modelmeta().custom_metadata_map
about = json.loads(inside["model.json"]) | {"resizes_itself": True, "runtime": "onnxruntime"}
assert about == json.loads(recorded["model.json"])
images = torch.load("images.pth")
onnx = [[torch.tensor(y) for y in session.run(None, {"image": x.numpy()})] for x in images]
torch.save([[script(x) for x in images], onnx], "found.pth")
"""


@pytest.mark.slow
def test_stock_detectron2_alone_runs_merged(trained, scenes, tmp_path):
    x = torch.randn(1, 3, 64, 96)
    torch.save(x, tmp_path / "x.pth")
    python("-c", STOCK_ONLY, trained / "merged_best", scenes, cwd=tmp_path)
    stock = load(tmp_path / "stock.pth")
    model, _ = Checkpoint.load(trained / "model_best.pth").detector()
    for name, expected in model.backbone(x).items():
        assert_close(stock["features"][name], expected, 1e-4)
    for task, reported in json.loads((trained / "summary.json").read_text())["scores"].items():
        assert stock["AP"][task] == pytest.approx(reported["AP"], abs=0.05)
    plain = (p for name, p in model.named_parameters() if not re.search(r"\.(tuned|norm)\.", name))
    assert stock["parameters"] == sum(parameter.numel() for parameter in plain)


@pytest.mark.slow
def test_the_readmes_deployment_snippet(trained, scenes, tmp_path):
    snippet = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    shutil.copytree(trained / "merged_best", tmp_path / "output/mine/merged_best")
    shutil.copy(scenes / "images/val_001.png", tmp_path / "photo.jpg")
    guard = "import sys; sys.modules['repadapter_d2'] = None\n"
    done = python("-c", guard + snippet, cwd=tmp_path)
    assert "pred_masks" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.slow
def test_export_from_a_lone_checkpoint_equals_the_hooks(trained, tmp_path):
    shutil.copy(trained / "model_final.pth", tmp_path / "copy.pth")
    python(ROOT / "tools/export_merged.py", tmp_path / "copy.pth", "--output", tmp_path / "out")
    for name in ("model.pth", "classes.json"):
        assert (tmp_path / "out" / name).read_bytes() == (trained / "merged" / name).read_bytes()
    assert json.loads((tmp_path / "out/classes.json").read_text()) == [
        "disc",
        "square",
        "star",
        "triangle",
    ]


@pytest.mark.slow
def test_export_overwrites_nothing(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    assert main(["export", str(run), "--output", str(run)]) == 2
    assert export_model(run / "model_0000049.pth") == run / "merged_0000049"
    for name in ("config.yaml", "merged/model.pth"):
        assert (run / name).read_bytes() == (trained / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("masks", "cascade"), [(True, False), (False, False), (True, True)])
def test_onnx_and_torchscript_run_alone_at_any_size(trained, scenes, tmp_path, masks, cascade):
    checkpoint = Checkpoint.load(trained / "model_final.pth")
    if cascade:
        as_cascade(checkpoint)
    checkpoint.cfg.MODEL.MASK_ON = masks
    checkpoint.cfg.INPUT.MIN_SIZE_TEST = 0  # So that the ONNX file does not resize.
    checkpoint.model = {k: v for k, v in checkpoint.model.items() if masks or "mask_head" not in k}
    photo = torch.tensor(np.array(read_image(str(scenes / "images/val_002.png"), "RGB")))
    photo = photo.permute(2, 0, 1)[None].float()
    images = [
        interpolate(photo, size, mode="bilinear")[0] for size in ((64, 64), (50, 90), (131, 77))
    ]
    # Under this threshold the blank has no detections.
    images.append(torch.full((3, 8, 8), 60.0))
    blank = checkpoint.detector()[0]([{"image": images[-1]}])[0]["instances"].scores.tolist()
    checkpoint.cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = max([0.05, *blank]) + 0.001
    model, cfg = checkpoint.detector()
    for kind in ("torchscript", "onnx"):
        write_export(kind, model, cfg, tmp_path / kind)
    assert json.loads((tmp_path / "onnx/model.json").read_text())["classes"] == cfg.DATASETS.CLASSES

    torch.save(images, tmp_path / "images.pth")
    python("-c", PORTABLE_ONLY, cwd=tmp_path)
    expected = [model.inference([{"image": x}], do_postprocess=False)[0] for x in images]
    assert [len(found) > 0 for found in expected] == [True, True, True, False]
    for runtime in load(tmp_path / "found.pth"):
        for want, (boxes, scores, classes, *rest) in zip(expected, runtime, strict=True):
            torch.testing.assert_close(boxes, want.pred_boxes.tensor, rtol=0, atol=0.01)
            torch.testing.assert_close(scores, want.scores, rtol=0, atol=1e-4)
            assert torch.equal(classes, want.pred_classes)
            wanted_masks = [want.pred_masks[:, 0]] if masks else []
            torch.testing.assert_close(rest, wanted_masks, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_torchvision_and_timm_load_the_backbone(scenes, tmp_path):
    real = {"MODEL.WEIGHTS": "hf://timm/resnet50.a1_in1k", "MODEL.RESNETS.RES2_OUT_CHANNELS": 256}
    real |= {"MODEL.RESNETS.STEM_OUT_CHANNELS": 64, "MODEL.RESNETS.WIDTH_PER_GROUP": 64}
    train(tiny_config(scenes, tmp_path, real | {"SOLVER.MAX_ITER": 2, "SOLVER.WARMUP_ITERS": 0}))
    state = load(export_model(tmp_path, "torchvision") / "backbone.pth")
    x = torch.randn(1, 3, 64, 64)
    model, _ = Checkpoint.load(tmp_path / "model_final.pth").detector()
    expected = model.backbone.bottom_up(x)["res5"].mean((2, 3))
    for plain in (torchvision.models.resnet50(), timm.create_model("resnet50")):
        plain.fc = torch.nn.Identity()
        plain.load_state_dict(state)
        assert_close(plain.eval()(x), expected, 1e-4)


@pytest.mark.slow
def test_torchvision_is_refused_with_the_stride_in_the_1x1(trained, tmp_path):
    with pytest.raises(UserError, match="stride in the 1x1"):
        export_model(trained, "torchvision", tmp_path)


@pytest.mark.slow
def test_the_manuals_onnx_snippet_gives_predicts_results_without_pytorch(trained, scenes, tmp_path):
    folder = export_model(trained, "onnx", tmp_path / "output/mine/onnx")
    exif = Image.Exif()
    exif[274] = 6
    photo = Image.open(scenes / "images/val_001.png").resize((333, 250))
    photo.rotate(90, expand=True).save(tmp_path / "photo.jpg", exif=exif)
    manual = (ROOT / "docs/deployment.md").read_text()
    snippet = next(x for x in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "infer" in x)
    guard = "import sys; sys.modules.update(torch=None, detectron2=None, repadapter_d2=None)\n"
    ending = "import pickle; pickle.dump(detect('photo.jpg', 0), open('found', 'wb'))"
    printed = python("-c", guard + snippet + ending, cwd=tmp_path).stdout
    run, found = Run(trained), pickle.loads((tmp_path / "found").read_bytes())
    wanted = run.predict(tmp_path / "photo.jpg")
    assert len(printed.splitlines()) == sum(x["score"] >= run.threshold for x in found)
    for index in range(3):
        box = wanted.pred_boxes.tensor[index].numpy()
        nearest = min(
            found,
            key=lambda x: (
                np.abs(x["bbox"][:2] - box[:2]).sum() + abs(x["score"] - wanted.scores[index])
            ),
        )
        assert nearest["bbox"] == pytest.approx([*box[:2], *(box[2:] - box[:2])], abs=1)
        assert nearest["score"] == pytest.approx(float(wanted.scores[index]), abs=0.01)
        assert nearest["mask"].sum() == pytest.approx(int(wanted.pred_masks[index].sum()), rel=0.05)
    line = python(folder / "infer.py", tmp_path / "photo.jpg", "--threshold", 0).stdout
    assert len(json.loads(line)["detections"]) == len(found)


@pytest.mark.slow
def test_int8_is_quantised_and_measured(trained, scenes, tmp_path, tmp_path_factory, capsys):
    merged = shutil.copytree(trained / "merged_best", tmp_path_factory.mktemp("alone") / "merged")
    command = ["export", str(merged), "--format", "onnx", "--int8", "--output", str(tmp_path)]
    assert main(command) == 2 and "--data" in capsys.readouterr().err
    assert main([*command, "--data", str(scenes)]) == 0
    measured = json.loads((tmp_path / "int8.json").read_text())
    assert measured["float32"]["AP"] == pytest.approx(
        Run(trained).summary["scores"]["segm"]["AP"], abs=0.5
    )
    assert measured["int8"]["AP"] > 0 and (tmp_path / "infer.py").exists()
    assert (tmp_path / "model.onnx").read_bytes().count(b"QuantizeLinear") > 53
