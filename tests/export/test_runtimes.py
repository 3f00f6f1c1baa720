"""An ONNX file finds the same objects in each runtime, whatever came before."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

from repadapter_d2 import Run
from repadapter_d2.config.nodes import with_overrides
from repadapter_d2.engine import Checkpoint
from repadapter_d2.export.formats import export_model
from repadapter_d2.export.onnx_resize import resample
from repadapter_d2.export.traceable import suppress_across_classes
from repadapter_d2.standalone.detections import Detections, nms_across_classes
from repadapter_d2.standalone.onnx_graph import RUNTIMES, OnnxGraph
from repadapter_d2.standalone.pipeline import channels_first

from ..support import as_cascade, assert_among, python

SIZES = [(64, 64), (50, 90), (131, 77), (96, 128), (33, 200), (480, 640), (97, 65), (20, 30)]
SIZES += [(1080, 607), (64, 96)]
#: At this threshold the model finds objects of even five times the size that it was trained on.
LOW_SCORE = 0.01


def model_like(trained, folder, masks=True, cascade=False, min_score=0.05):
    checkpoint = Checkpoint.load(trained / "model_final.pth")
    if cascade:
        as_cascade(checkpoint)
    settings = {"MODEL.MASK_ON": masks, "TEST.CROSS_CLASS_NMS": 0.7}
    settings["MODEL.ROI_HEADS.SCORE_THRESH_TEST"] = min_score
    checkpoint.cfg = with_overrides(checkpoint.cfg, settings)
    checkpoint.model = {k: v for k, v in checkpoint.model.items() if masks or "mask_head" not in k}
    checkpoint.save(folder / "model_final.pth")
    return folder / "model_final.pth"


def images_of_all_sizes(scenes):
    """A graph's input at each of SIZES, with a blank one among them."""
    photos = sorted(scenes.glob("images/train_*"))
    images = [np.array(Image.open(x).resize(size)) for x, size in zip(photos, SIZES, strict=False)]
    images.insert(4, np.zeros((70, 70, 3), np.uint8))
    return [channels_first(rgb, "RGB") for rgb in images]


@pytest.mark.slow
@pytest.mark.parametrize(("masks", "resize"), [(False, True), (True, True), (True, False)])
def test_both_runtimes_agree_at_every_size(trained, scenes, tmp_path, masks, resize):
    source = model_like(trained, tmp_path, masks, cascade=not masks, min_score=LOW_SCORE)
    folder = export_model(source, "onnx", resize=resize)
    graphs = [OnnxGraph((folder / "model.onnx").read_bytes(), name, 1) for name in RUNTIMES]
    for image in images_of_all_sizes(scenes):
        first, second = (graph(image) for graph in graphs)
        assert len(first) == len(second) and (len(first) or not image.any())
        assert_among(first, second)
        assert_among(second, first)


def with_features(folder):
    """Return the graph with the FPN's maps and the RPN's hidden ones as further outputs."""
    proto = onnx.load(folder / "model.onnx")
    readers = [x for x in proto.graph.node if x.op_type == "RoiAlign" or "objectness" in x.name]
    for name in dict.fromkeys(x.input[0] for x in readers if x.op_type in ("RoiAlign", "Conv")):
        proto.graph.output.add(name=name)
    return proto.SerializeToString()


@pytest.mark.slow
def test_in_int8_both_runtimes_are_about_as_near_to_float32(trained, scenes, tmp_path):
    """Each rounds in its own places, which reorders this weak model's boxes but not its features.

    With the bias inside the FPN's output layers, OpenVINO errs two to three times as much.
    """
    source = model_like(trained, tmp_path, min_score=LOW_SCORE)
    exact = OnnxGraph(with_features(export_model(source, "onnx")), threads=1)
    content = with_features(export_model(source, "onnx", int8=True))
    graphs = [exact, *(OnnxGraph(content, name, 1) for name in RUNTIMES)]
    for image in images_of_all_sizes(scenes):
        outputs = [graph.outputs(image) for graph in graphs]
        (finds_objects,) = {bool(len(each[0])) for each in outputs}
        assert finds_objects or not image.any()
        reference, first, second = (np.concatenate(each[4:], axis=None) for each in outputs)
        errors = [np.linalg.norm(features - reference) for features in (first, second)]
        assert max(errors) < 1.4 * min(errors)


@pytest.mark.slow
def test_no_detections_after_some_in_both_runtimes(trained, scenes, tmp_path):
    source = model_like(trained, tmp_path)
    blank, photo = (
        np.zeros((64, 64, 3), np.uint8),
        np.array(Image.open(scenes / "images/val_001.png")),
    )
    checkpoint = Checkpoint.load(source)
    above_blank = max([0.05, *Run(source).predict(blank).scores.tolist()]) + 0.001
    checkpoint.cfg = with_overrides(
        checkpoint.cfg, {"MODEL.ROI_HEADS.SCORE_THRESH_TEST": above_blank}
    )
    checkpoint.save(source)
    content, count = (
        (export_model(source, "onnx") / "model.onnx").read_bytes(),
        len(Run(source).predict(photo)),
    )
    for runtime in RUNTIMES:
        graph = OnnxGraph(content, runtime, 1)
        found = [graph(channels_first(rgb, "RGB")) for rgb in (photo, blank, photo)]
        assert list(map(len, found)) == [count, 0, count] and count


@pytest.mark.slow
def test_the_bare_graphs_suppress_across_classes(trained, scenes, tmp_path):
    source, rgb = model_like(trained, tmp_path), np.array(Image.open(scenes / "images/val_001.png"))
    expected = Run(source).predict(rgb).scores
    assert not torch.equal(expected, Run(trained / "model_final.pth").predict(rgb).scores)
    pixels = channels_first(rgb, "RGB")
    graph = OnnxGraph((export_model(source, "onnx") / "model.onnx").read_bytes())
    script = torch.jit.load(export_model(source, "torchscript") / "model.ts")
    through_folder = Run(tmp_path / "onnx").predict(rgb).scores
    for scores in (graph(pixels).scores, script(torch.tensor(pixels))[1].detach(), through_folder):
        assert scores.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.slow
def test_infer_takes_folders_and_lists_in_openvino_alone(trained, scenes, tmp_path):
    folder = export_model(trained, "onnx", tmp_path / "onnx")
    (tmp_path / "photos/deep").mkdir(parents=True)
    for name in ("photos/a.png", "photos/deep/b.png", "photos/.hidden.png", "é c.png"):
        shutil.copy(scenes / "images/val_001.png", tmp_path / name)
    (tmp_path / "list.txt").write_text("absent.png\r\n\r\né c.png\r\n", encoding="utf-8-sig")
    code = (
        "import runpy, sys; sys.modules.update(torch=None, onnxruntime=None)\n"
        "sys.argv = sys.argv[1:]\n"
        "try: runpy.run_path(sys.argv[0], run_name='__main__')\n"
        "finally: assert not any(x.startswith('openvino_telemetry.') for x in sys.modules)"
    )
    flags = ["--runtime", "openvino", "--threads", 1, "--threshold", 0.1]
    done = python(
        "-c", code, folder / "infer.py", "photos", "list.txt", *flags, cwd=tmp_path, check=False
    )
    assert done.returncode == 1 and "absent.png" in done.stderr and "Traceback" not in done.stderr
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [x["file_name"] for x in lines] == ["photos/a.png", "photos/deep/b.png", "é c.png"]
    expected = Run(trained).predict(tmp_path / "é c.png", 0.1).scores.tolist()
    for line in lines:
        assert [x["score"] for x in line["detections"]] == pytest.approx(expected, abs=1e-3)


def test_resampling_is_pillows():
    draw = np.random.default_rng(0)
    for _ in range(200):
        length, new_length = draw.integers(1, draw.choice([8, 300]), 2).tolist()
        rgb = draw.integers(256, size=(length, 4, 3), dtype=np.uint8)
        expected = Image.fromarray(rgb).resize((4, new_length), Image.Resampling.BILINEAR)
        channels = torch.tensor(rgb).permute(2, 0, 1).float()
        actual = resample(channels, torch.tensor(length), torch.tensor(new_length)).permute(1, 2, 0)
        # Only a value that lies half way may round the other way.
        assert np.abs(actual.numpy() - np.array(expected)).max() <= 1


def test_the_graphs_nms_is_the_greedy_one():
    draw = np.random.default_rng(0)
    for count in [0, *draw.integers(1, 120, 60)]:
        corners = draw.uniform(0, 12, (count, 2))
        boxes = np.hstack([corners, corners + draw.uniform(10, 14, (count, 2))])
        scores, classes = np.sort(draw.random(count))[::-1].copy(), draw.integers(3, size=count)
        iou = draw.uniform(0.3, 0.8)
        expected = nms_across_classes(Detections(boxes, scores, classes), iou).scores
        actual = suppress_across_classes(*map(torch.tensor, (boxes, scores, classes)), iou)
        assert actual.sort(descending=True).values.tolist() == pytest.approx(expected.tolist())
