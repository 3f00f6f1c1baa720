"""After training: the report, its analysis, and the model that ships."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import HookBase
from detectron2.structures import Boxes, BoxMode, Instances
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import repadapter_d2
from repadapter_d2.cli import main
from repadapter_d2.evaluation.coco import CocoEvaluator
from repadapter_d2.evaluation.errors import find_mistakes
from repadapter_d2.evaluation.matching import EvalResult
from repadapter_d2.evaluation.report import write_report

from .support import CONFIG, TINY, load


def outcome_of(images, classes):
    """Each image is (objects, detections): (class, x) and (class, x, score), of 10 px boxes."""
    records = []
    for index, (objects, _) in enumerate(images):
        boxes = [
            {"category_id": c, "bbox": [x, 0, 10, 10], "bbox_mode": BoxMode.XYWH_ABS}
            for c, x in objects
        ]
        records.append({"image_id": index, "file_name": f"<i>{index}.png", "annotations": boxes})
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop("made", None)
    DatasetCatalog.register("made", lambda: records)
    evaluator = CocoEvaluator("made", classes, ["bbox"], False, [])
    for record, (_, rows) in zip(records, images, strict=True):
        labels, x, scores = torch.tensor(rows).float().view(-1, 3).T
        boxes = Boxes(torch.stack([x, 0 * x, x + 10, 0 * x + 10], 1))
        found = Instances((10, 999), pred_boxes=boxes, scores=scores, pred_classes=labels.long())
        evaluator.process([record], [{"instances": found}])
    scores = evaluator.evaluate()
    return EvalResult("made", classes, scores, evaluator.images, evaluator.matches)


HITS = [(0, 0, 0.6), (1, 100, 0.6)]
MISTAKES = {
    "missed": ([(0, 200)], []),
    "background": ([], [(0, 500, 0.9)]),
    "class": ([(0, 200)], [(1, 200, 0.9)]),
    "loose": ([(0, 200)], [(0, 205, 0.9)]),
    "duplicate": ([(0, 200)], [(0, 200, 0.95), (0, 201, 0.9)]),
    "both": ([], [(0, 105, 0.9)]),
}


@pytest.mark.parametrize("kind", MISTAKES)
def test_each_kind_of_mistake_is_counted_and_costs_all_that_is_lost(kind):
    objects, detections = MISTAKES[kind]
    outcome = outcome_of([([(0, 0), (1, 100), *objects], HITS + detections)] * 3, ["a", "b"])
    mistakes, lost = find_mistakes(outcome, 0.5), 100 - outcome.scores["bbox"]["AP50"]
    assert mistakes.counts == dict.fromkeys(MISTAKES, 0) | {kind: 3} and lost > 5
    assert mistakes.costs == pytest.approx(dict.fromkeys(MISTAKES, 0) | {kind: lost})


def test_the_confusion_matrix_and_the_threshold():
    detections = [(0, 0, 0.9), (0, 100, 0.8), (0, 200, 0.7), (1, 500, 0.3), (1, 600, 0.2)]
    outcome = outcome_of([([(0, 0), (1, 100), (0, 200), (1, 300)], detections)], ["a", "b"])
    assert outcome.threshold == pytest.approx(0.5, abs=0.011)
    assert find_mistakes(outcome, 0.25).confusion.tolist() == [[2, 0, 0], [1, 0, 1], [0, 1, 0]]


def random_images(seed, count, classes):
    draw, images = np.random.default_rng(seed), []
    for _ in range(count):
        objects = [(int(draw.integers(classes)), 20 * i) for i in range(draw.integers(6))]
        near = [
            (c if draw.random() < 0.8 else 0, x + draw.normal(0, 2), draw.random())
            for c, x in objects
        ]
        images.append((objects, [*near[1:], (0, 300, draw.random())]))
    return images


@pytest.mark.parametrize("seed", range(4))
def test_a_resample_scores_as_the_coco_api_scores_those_images(seed):
    images, times = random_images(seed, 12, 3), np.random.default_rng(seed).integers(3, size=12)
    drawn = [image for image, count in zip(images, times, strict=True) for _ in range(count)]
    expected = outcome_of(drawn, list("abc")).scores["bbox"]["AP"]
    assert outcome_of(images, list("abc")).matches["bbox"].ap(times) == pytest.approx(expected)


def test_the_page_escapes_needs_no_network_and_is_bounded(tmp_path):
    classes = [f"<script>螺{index}" + "x" * 500 for index in range(300)]
    outcome = outcome_of(random_images(0, 150, 300), classes)
    write_report(tmp_path, outcome, lambda _: np.zeros((400, 999, 3), np.uint8), "<b>run", 0.5)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;螺" in page and not re.search("<script|<b>run|<i>\\d|https?:", page)
    assert page.count("<image") <= 20 and len(page) < 400_000
    titles = ["How good is it?", "Which threshold should I use?", "What costs most?", "Show me"]
    assert re.findall("<h2>(.*?)</h2>", page) == titles


def test_pycocotools_gives_the_score_from_the_labels_own_file(trained, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    labels = json.loads((data / "val.json").read_text()) | {"info": {}}
    for entry in labels["categories"] + labels["annotations"]:
        key = "category_id" if "bbox" in entry else "id"
        entry[key] = 50 - 7 * entry[key]
    (data / "val.json").write_text(json.dumps(labels))
    assert main(["evaluate", str(trained), str(data), "--output", str(tmp_path / "out")]) == 0
    scores, truth = json.loads((tmp_path / "out/scores.json").read_text()), COCO(data / "val.json")
    for task in ("bbox", "segm"):
        scorer = COCOeval(truth, truth.loadRes(str(tmp_path / "out/predictions.json")), task)
        scorer.evaluate(), scorer.accumulate(), scorer.summarize()
        assert 100 * scorer.stats[0] == pytest.approx(scores[task]["AP"]) and scores[task]["AP"] > 0
    assert scores == json.loads((trained / "scores.json").read_text())
    assert repadapter_d2.Run(trained).threshold == scores["threshold"] != 0.5


def test_a_folder_with_no_splits_is_scored_whole(trained, scenes, tmp_path, capsys):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "train.json").unlink()
    (data / "val.json").rename(data / "labels.json")
    run = shutil.copytree(trained, tmp_path / "run")
    assert repadapter_d2.Run(run).evaluate(data) == repadapter_d2.Run(run).summary["scores"]
    command = [
        "train",
        "--config-file",
        str(run / "config.yaml"),
        "--eval-only",
        "--data",
        str(data),
    ]
    capsys.readouterr()
    assert main(command) == 0 and re.search(r"\(images\) +6\n", capsys.readouterr().out)


def test_the_best_model_is_merged_too_and_named_last(trained, scenes, tmp_path, capsys):
    class Spoil(HookBase):
        def after_step(self):
            if self.trainer.iter == 1:
                self.trainer.model.roi_heads.box_predictor.cls_score.bias.data[-1] += 99

    options = {"MODEL.WEIGHTS": trained / "merged", "SOLVER.MAX_ITER": 2, "TEST.EVAL_PERIOD": 1}
    options |= {"SOLVER.BASE_LR": 1e-6}
    repadapter_d2.train(trained / "config.yaml", output=tmp_path, options=options, hooks=[Spoil()])
    assert f"Deploy {tmp_path / 'merged_best'} " in capsys.readouterr().out.splitlines()[-1]
    key = "roi_heads.box_predictor.cls_score.bias"
    for merged, checkpoint in (("merged", "model_final"), ("merged_best", "model_best")):
        assert load(tmp_path / merged / "model.pth")["model"][key].equal(
            load(tmp_path / f"{checkpoint}.pth")["model"][key]
        )


def test_the_runs_own_data_keeps_its_holdout_after_a_move(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    (data / "val.json").unlink()
    run = repadapter_d2.train(CONFIG, data, tmp_path / "run", TINY | {"SOLVER.MAX_ITER": 1})
    run.evaluate(data.rename(tmp_path / "moved"), tmp_path / "moved/report")
    assert json.loads((tmp_path / "moved/report/scores.json").read_text())["images"] == 5
    assert main(["check", str(tmp_path / "moved")]) == 0
