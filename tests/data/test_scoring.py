"""Each protocol against its reference implementation, on imperfect predictions."""

import copy
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from cityscapesscripts.evaluation import evalInstanceLevelSemanticLabeling as official
from detectron2.data import DatasetCatalog
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.evaluation.pascal_voc_evaluation import voc_eval
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from repadapter_d2.evaluation.scores import format_scores

from .cityscapes_frames import write_cityscapes
from .folders import coco_document, voc_xml, write, write_coco, write_images, write_voc
from .predictions import damaged, perfect, prepared, score

pytestmark = pytest.mark.filterwarnings("ignore:.*in1d:DeprecationWarning")


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    return tmp_path


def nothing(record):
    return perfect(record)[:0]


def test_coco_matches_the_coco_api(datasets, capsys):
    document = coco_document(range(12))
    document["annotations"][3]["iscrowd"] = 1
    labels = datasets / "coco/annotations/instances_val2017.json"
    write(labels, {**document, "info": {}})
    write_images(datasets / "coco/val2017", range(12))
    cfg = prepared(masks=True, training=False, TEST=("coco_2017_val",))
    ours = score(cfg, damaged)
    assert capsys.readouterr().out == ""

    for task, other in (("bbox", "segmentation"), ("segm", "bbox")):
        found = [
            {k: v for k, v in x.items() if k != other} | {"category_id": x["category_id"] + 1}
            for record in DatasetCatalog.get("coco_2017_val")
            for x in instances_to_coco_json(damaged(record), record["image_id"])
        ]
        truth = COCO(labels)
        api = COCOeval(truth, truth.loadRes(found), task)
        api.evaluate(), api.accumulate(), api.summarize()
        keys = ("AP", "AP50", "AP75", "APs", "APm")
        assert [ours[task][key] for key in keys] == pytest.approx(100 * api.stats[:5])
        assert 5 < ours[task]["AP"] < 95
    assert [scores["AP"] for scores in score(cfg, nothing).values()] == [0, 0]


@pytest.mark.parametrize("year", [2007, 2012])
def test_voc_matches_detectron2s_port_of_the_devkit(datasets, year):
    root = write_voc(datasets / f"VOC{year}", val=range(12))
    for i in range(12):
        objects = [
            ("cat", [i, 5, 30, 30]),
            ("cat", [9, 9, 36, 33], i % 2),
            ("dog", [40, i, 75, 50]),
        ]
        write(root / f"Annotations/p{i}.xml", voc_xml(i, objects))
    name = f"voc_{year}_val"
    cfg = prepared(training=False, TEST=(name,))
    assert len(cfg.DATASETS.CLASSES) == 20
    lines = {"cat": "", "dog": ""}
    for record in DatasetCatalog.get(name):
        for x in instances_to_coco_json(damaged(record), record["image_id"]):
            x0, y0, width, height = x["bbox"]
            line = f"{x['image_id']} {x['score']} {x0 + 1} {y0 + 1} {x0 + width} {y0 + height}\n"
            lines[cfg.DATASETS.CLASSES[x["category_id"]]] += line
    for animal, text in lines.items():
        write(root / f"{animal}.txt", text)
    files = [
        str(root / path) for path in ("{}.txt", "Annotations/{}.xml", "ImageSets/Main/val.txt")
    ]
    ap = 100 * np.array(
        [
            [voc_eval(*files, animal, t / 100, year == 2007)[2] for t in range(50, 100, 5)]
            for animal in lines
        ]
    )
    assert 5 < ap.mean() < 95
    assert score(cfg, damaged)["bbox"] == pytest.approx(
        {"AP": ap.mean(), "AP50": ap[:, 0].mean(), "AP75": ap[:, 5].mean()}
        | {"AP-cat": ap[0].mean(), "AP-dog": ap[1].mean()}
    )
    assert (score(cfg)["bbox"]["AP"], score(cfg, nothing)["bbox"]["AP"]) == (100, 0)


def test_own_data_ignores_difficult_objects_and_counts_every_detection(tmp_path):
    grid = [("nut", [x, y, x + 4, y + 4]) for x in range(0, 75, 5) for y in range(0, 50, 5)]
    objects = [*grid, ("nut", [0, 50, 70, 60], True)]
    write(write_voc(tmp_path, train=[0], val=[1]) / "Annotations/p1.xml", voc_xml(1, objects))
    cfg = prepared(tmp_path)
    assert score(cfg)["bbox"] == {"AP": 100, "AP50": 100, "AP75": 100, "AP-nut": 100}
    assert score(cfg, lambda record: perfect(record)[:-1])["bbox"]["AP"] == 100
    assert score(cfg, lambda record: perfect(record)[:75])["bbox"]["AP"] == pytest.approx(
        5100 / 101
    )


def test_cityscapes_matches_cityscapesscripts(datasets, monkeypatch):
    (datasets / "cwd").mkdir()
    monkeypatch.chdir(datasets / "cwd")
    write_cityscapes(datasets, train=1, val=4)
    name = "cityscapes_fine_instance_seg_val"
    cfg = prepared(masks=True, TRAIN=(name.replace("val", "train"),), TEST=(name,))
    assert cfg.INPUT.MASK_FORMAT == "bitmask"
    assert (score(cfg)["segm"]["AP"], score(cfg, nothing)["segm"]["AP"]) == (100, 0)

    def only_groups(record):
        groups = [{**x, "iscrowd": 0} for x in record["annotations"] if x["iscrowd"]]
        assert len(groups) == 1
        return perfect({**record, "annotations": groups})

    assert score(cfg, only_groups)["segm"]["AP"] == 0

    settings = copy.copy(official.args)
    settings.predictionPath, settings.quiet = str(datasets), True
    official.setInstanceLabels(settings)
    lists = []
    for frame, record in enumerate(DatasetCatalog.get(name)):
        found, text = damaged(record), ""
        for i, mask in enumerate(found.pred_masks):
            Image.fromarray(mask.to(torch.uint8).numpy()).save(datasets / f"{frame}_{i}.png")
            label = official.name2label[cfg.DATASETS.CLASSES[found.pred_classes[i]]]
            text += f"{frame}_{i}.png {label.id} {found.scores[i].item()}\n"
        lists.append(str(datasets / f"{frame}.txt"))
        write(Path(lists[-1]), text)
    maps = sorted(map(str, datasets.glob("cityscapes/gtFine/val/*/*_instanceIds.png")))
    matches = official.matchGtWithPreds(lists, maps, official.instances2dict(maps), settings)
    direct = official.computeAverages(official.evaluateMatches(matches, settings), settings)
    ours = score(cfg, damaged)["segm"]
    assert 5 < ours["AP"] < 95
    assert [ours["AP"], ours["AP50"], ours["AP-car"]] == pytest.approx(
        [100 * direct["allAp"], 100 * direct["allAp50%"], 100 * direct["classes"]["car"]["ap"]]
    )
    assert not list(Path.cwd().iterdir())


@pytest.mark.slow
def test_two_ranks_agree_with_one(tmp_path):
    good, bad = write_coco(tmp_path / "good"), write_coco(tmp_path / "bad")
    write(bad / "images/p1.jpg", "not a picture")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.data.one_rank", str(rank), tmp_path],
            cwd=Path(__file__).parents[2],
        )
        for rank in range(2)
    ]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    main, other = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert main["scores"] == score(prepared(good, masks=True), damaged)
    assert other["scores"] == {}
    assert main["error"] == other["error"] and "p1.jpg" in main["error"]


def test_class_names_stay_text_in_the_table():
    scores = {"AP": 12.34, "AP50": 50.0, "AP-007": 1.0, "AP-1e3": 23.68}
    text = format_scores({"bbox": scores, "segm": scores})
    assert text.startswith("box AP 12.3, AP50 50.0\nmask AP 12.3")
    assert re.search(r"\n007 +1.0 +1.0\n1e3 +23.7 +23.7$", text)
