"""What a release stored opens, whole."""

import json

import pytest
import torch
from PIL import Image

from repadapter_d2.cli import main
from repadapter_d2.engine import Checkpoint
from repadapter_d2.export.formats import export_model
from repadapter_d2.predict import Predictor

from ..support import CONFIG, load, words
from .format_1 import CLASSES, TYPED, write_run


@pytest.fixture
def old(scenes, tmp_path):
    return tmp_path / "run", write_run(tmp_path / "run", scenes)


def first_command(scenes, folder):
    typed = words(TYPED | {"OUTPUT_DIR": folder})
    return ["train", "--config-file", CONFIG, "--data", str(scenes), *typed]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "merged", "model_0000001.pth"])
def test_it_predicts(old, scenes, source):
    folder, model = old
    path = scenes / "images/val_001.png"
    bgr = torch.tensor(bytearray(Image.open(path).tobytes())).view(64, 64, 3).permute(2, 0, 1)
    expected = model([{"image": bgr.flip(0).float()}])[0]["instances"]
    predictor = Predictor(folder / source)
    assert predictor.classes == CLASSES and len(expected) > 0
    torch.testing.assert_close(predictor(path).scores[:5], expected.scores[:5], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_it_exports(old, tmp_path):
    folder, _ = old
    again = load(export_model(folder, output=tmp_path / "again") / "model.pth")
    torch.testing.assert_close(again["model"], load(folder / "merged/model.pth")["model"])
    assert (
        json.loads((export_model(folder, "onnx") / "model.json").read_text())["classes"] == CLASSES
    )


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["model_0000001.pth", "merged"])
def test_it_is_scored_by_the_command_that_began_it(old, scenes, weights, capsys):
    folder, _ = old
    command = first_command(scenes, folder)
    assert main([*command, "--eval-only", "MODEL.WEIGHTS", str(folder / weights)]) == 0
    assert "mask AP" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("by", ["the first command", "its config"])
def test_it_resumes(old, scenes, by, capsys):
    folder, model = old
    saved = ["train", "--config-file", str(folder / "config.yaml")]
    assert (
        main([*(saved if by == "its config" else first_command(scenes, folder)), "--resume"]) == 0
    )
    assert "config differs" not in capsys.readouterr().out
    final = Checkpoint.load(folder / "model_final.pth")
    solver = final.cfg.SOLVER
    assert (final.step, solver.OPTIMIZER, solver.BASE_LR) == (4, "AdamW", 0.001)
    assert {int(state["step"]) for state in final.solver["optimizer"]["state"].values()} == {4}
    key = "backbone.bottom_up.res3.0.conv1.weight"
    assert torch.equal(final.model[key], model.state_dict()[key]) and final.seconds > 5
    assert json.loads((folder / "metrics.json").read_text().splitlines()[0])["total_loss"] == 2.5
