"""`repadapter evaluate`, and the files that it and training write."""

import json
import re
import shutil

import pytest
from detectron2.engine import HookBase
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import repadapter_d2
from repadapter_d2.cli import main

from ..support import CONFIG, TINY, load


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
