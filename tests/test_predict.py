import json
import shutil

import pytest
import torch
from detectron2.config import get_cfg
from detectron2.data.detection_utils import read_image
from detectron2.engine import DefaultPredictor
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools.coco import COCO

from repadapter_d2.cli import main
from repadapter_d2.drawing import draw_detections
from repadapter_d2.predict import Predictor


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
