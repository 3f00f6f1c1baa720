import json
import os
import shutil
from collections import Counter
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools.coco import COCO

from repadapter_d2.cli import main
from repadapter_d2.data import check_folder
from repadapter_d2.predict import Predictor
from repadapter_d2.prelabel.files import predict_files
from repadapter_d2.utils.drawing import draw_detections, font_for


@pytest.mark.parametrize("source", ["", "merged", "model_final.pth"])
def test_predictor_equals_detectron2s(trained, scenes, tmp_path, source):
    Image.open(scenes / "images/val_001.png").resize((150, 100)).save(tmp_path / "wide.png")
    cfg = get_cfg()
    cfg.merge_from_file(str(trained / "merged/config.yaml"))
    expected = DefaultPredictor(cfg)(read_image(str(tmp_path / "wide.png"), "BGR"))["instances"]
    actual = Predictor(trained / source)(tmp_path / "wide.png")
    assert len(expected) > 0
    torch.testing.assert_close(
        actual.pred_boxes.tensor, expected.pred_boxes.tensor, atol=0.01, rtol=0
    )


def test_folders_twins_and_unreadable_files(trained, scenes, tmp_path, capsys):
    for name in ("one/a.png", "one/deep/$x_1$ é.PNG", "two/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(scenes / "images/val_001.png", tmp_path / name)
    (tmp_path / "one/broken.jpg").write_bytes(b"not an image")
    (tmp_path / "one/notes.txt").write_text("not an image either")
    output = tmp_path / "out"
    command = ["predict", str(trained), str(tmp_path / "one"), str(tmp_path / "two/a.png")]
    assert main([*command, "--output", str(output)]) == 0
    assert "broken.jpg" in capsys.readouterr().out
    written = sorted(str(path.relative_to(output)) for path in output.rglob("*.*"))
    assert written == ["a (2).png", "a.png", "deep/$x_1$ é.PNG", "results.json"]

    results = json.loads((output / "results.json").read_text())
    assert len({entry["file_name"] for entry in results}) == 3
    loaded = COCO()
    loaded.dataset = COCO(scenes / "val.json").dataset | {"info": {}}
    loaded.createIndex()
    assert len(loaded.loadRes(results).anns) == len(results)
    assert main([*command, "--output", str(tmp_path / "one")]) == 2


def test_drawing_tints_the_mask_and_takes_any_name():
    mask = torch.zeros(1, 100, 100, dtype=torch.bool)
    mask[0, 50:60, 50:60] = True
    found = Instances((100, 100), pred_boxes=Boxes(torch.tensor([[40.0, 40, 80, 80]])))
    found.scores, found.pred_classes, found.pred_masks = torch.ones(1), torch.zeros(1).long(), mask
    picture = draw_detections(Image.new("RGB", (100, 100)), found, ["$\\bad{ <b>Ж"])
    inked = [picture.getpixel(xy) != (0, 0, 0) for xy in ((55, 55), (80, 60), (70, 70), (5, 95))]
    assert inked == [True, True, False, False]


@pytest.mark.parametrize("kind", ["coco", "yolo", "labelme"])
def test_labels_pass_the_check_and_hold_the_detections(trained, scenes, tmp_path, kind):
    images = sorted(scenes.glob("images/val_*"))
    results = predict_files(trained, images, tmp_path, 0.1, labels=kind, pictures=False)
    report = check_folder(tmp_path / "dataset", masks=True)
    wanted = Counter(entry["category_name"] for entry in results if entry["score"] >= 0.1)
    assert sum(report.objects.values(), Counter()) == wanted and wanted.total() > 5
    assert sum(report.images.values()) == 6 and not list(tmp_path.glob("*.png"))


def test_no_file_name_loses_the_batch(trained, scenes, tmp_path):
    names = [os.fsdecode(b"caf\xe9.png"), "é" * 125 + ".png", "é" * 124 + "x.png", "a.jfif"]
    (tmp_path / "in").mkdir()
    for name in names:
        Image.open(scenes / "images/val_001.png").save(tmp_path / "in" / name)
    predict_files(trained, [tmp_path / "in"], tmp_path / "out", 0.1, labels="yolo")
    results = json.loads((tmp_path / "out/results.json").read_bytes())
    assert {Path(entry["file_name"]).name for entry in results} == set(names)
    assert len([path for path in (tmp_path / "out").iterdir() if path.is_file()]) == 5
    assert sum(check_folder(tmp_path / "out/dataset", False).images.values()) == 4


def test_a_video_gives_each_frames_detections_and_a_video(trained, scenes, tmp_path):
    frames = [np.array(Image.open(path))[:63] for path in sorted(scenes.glob("images/val_*"))]
    with av.open(str(tmp_path / "clip.mkv"), "w") as file:
        stream = file.add_stream("ffv1", rate=5, width=64, height=63, pix_fmt="bgr0")
        for frame in [*(av.VideoFrame.from_ndarray(x, "rgb24") for x in frames), None]:
            file.mux(stream.encode(frame))
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    predict_files(trained, [tmp_path / "broken.mp4", tmp_path / "clip.mkv"], tmp_path / "out")
    lines = [json.loads(line) for line in (tmp_path / "out/clip.jsonl").read_text().splitlines()]
    predictor = Predictor(trained)
    assert [line["time"] for line in lines] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    for line, frame in zip(lines, frames, strict=True):
        assert [x["score"] for x in line["detections"]] == predictor(frame).scores.tolist()
    with av.open(str(tmp_path / "out/clip.mp4")) as file:
        assert len(list(file.decode(video=0))) == 6


def test_names_that_no_font_has_are_told_apart():
    found = Instances((99, 99), pred_boxes=Boxes(torch.tensor([[9.0, 40, 80, 80]])))
    found.pred_classes = torch.zeros(1).long()
    assert font_for("Жук", 12)[1] and not font_for("\U00013000\U0001b170螺", 12)[1]
    pictures = []
    for classes in (["\U00013000\U0001b170螺"], ["", "\U00013000\U0001b170螺"]):
        picture = draw_detections(Image.new("RGB", (99, 99), "white"), found, classes)
        pictures.append(np.array(picture).max(axis=2) < 99)
        found.pred_classes += 1
    assert not np.array_equal(*pictures)


def test_a_picture_never_replaces_the_datasets_clean_copy(trained, scenes, tmp_path):
    source = shutil.copytree(
        scenes / "images", tmp_path / "in/dataset/images", ignore=lambda _, names: names[1:]
    )
    predict_files(trained, [tmp_path / "in"], tmp_path / "out", 0, labels="coco")
    (image,) = source.iterdir()
    assert (tmp_path / "out/dataset/images" / image.name).read_bytes() == image.read_bytes()
