"""Measurements, label images, counts and thresholds for each class."""

import json
import pickle
import runpy
import shutil
from collections import Counter

import numpy as np
import pytest
from detectron2.structures import Instances
from PIL import Image
from pycocotools import mask as mask_util

from repadapter_d2 import Run, UserError, train
from repadapter_d2.cli import main
from repadapter_d2.cli.arguments import parse_arguments
from repadapter_d2.data import check_folder
from repadapter_d2.predict.command.measurements import measure_mask

from ..support import CONFIG, TINY
from .support import predict, results, table


def test_measurements_are_those_of_the_pixels():
    draw = np.random.default_rng(0)
    for _ in range(500):
        mask = draw.random(draw.integers(1, 7, 2)) < draw.choice([0.05, 0.5, 1])
        mask = np.pad(mask, draw.choice(2, (2, 2), p=[0.2, 0.8]))
        rle = mask_util.encode(np.asfortranarray(mask))
        measured = measure_mask(rle | {"counts": rle["counts"].decode()})
        assert measured.area == mask_util.area(rle)
        assert measured.touches_edge == (mask[[0, -1]].any() or mask[:, [0, -1]].any())
        if mask.any():
            y, x = np.argwhere(mask).mean(axis=0) + 0.5
            assert measured[1:3] == pytest.approx((x, y), abs=0.0051)


@pytest.mark.slow
def test_rows_and_label_images_describe_the_same_objects(trained, scenes, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "blank.png")
    photos, output = (
        [*sorted(scenes.glob("images/val_*")), tmp_path / "blank.png"],
        tmp_path / "out",
    )
    assert predict(trained, photos, output, "--labels", "masks", "--threshold", "0.15") == 0
    rows, visible = table(output / "detections.csv"), Counter()
    for photo in photos:
        own = [row for row in rows if row["file"] == str(photo)]
        found = [x for x in results(output) if x["file_name"] == str(photo) and x["score"] >= 0.15]
        numbers = np.array(Image.open(output / "dataset/instances" / photo.name))
        expected = np.zeros_like(numbers)
        for row, entry in reversed(list(zip(own, found, strict=True))):
            assert int(row["area"]) == mask_util.area(entry["segmentation"])
            expected[mask_util.decode(entry["segmentation"]) > 0] = int(row["id"])
        is_speck = np.bincount(expected.ravel()) < 5  # All that better masks leave of an object.
        expected[is_speck[expected]] = 0
        assert np.array_equal(numbers, expected)
        visible.update(row["class"] for row in own if int(row["id"]) in numbers)
    report = check_folder(output / "dataset", masks=True)
    assert +sum(report.objects.values(), Counter()) == visible and visible.total() > 5


@pytest.mark.slow
def test_the_count_errors_are_those_of_predict(trained, scenes, tmp_path):
    run, labels = Run(trained), json.loads((scenes / "val.json").read_text())
    run.evaluate(output=tmp_path / "report")
    assert predict(trained, sorted(scenes.glob("images/val_*")), tmp_path / "out") == 0
    true = Counter((x["image_id"], x["category_id"]) for x in labels["annotations"])
    counts = json.loads((tmp_path / "report/scores.json").read_text())["counts"]
    for category in labels["categories"]:
        detected = np.array(
            [int(row[category["name"]]) for row in table(tmp_path / "out/counts.csv")]
        )
        labelled = np.array([true[image["id"], category["id"]] for image in labels["images"]])
        assert counts[category["name"]] == {
            "threshold": run.threshold,
            "labelled": labelled.sum(),
            "detected": detected.sum(),
            "mean_absolute_error": pytest.approx(np.abs(detected - labelled).mean()),
        }


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--threshold 0.3 RUN", {None: 0.3}),
        ("--threshold a=0.3 data=.5 RUN", {"a": 0.3, "data": 0.5}),
        (
            "RUN --threshold 0.1 a=b=0.3 --threshold=-c=1e-2 d=0.2",
            {None: 0.1, "a=b": 0.3, "-c": 0.01, "d": 0.2},
        ),
    ],
)
def test_thresholds_on_the_command_line(words, expected):
    args = parse_arguments(["export", *words.split()])
    assert args.source == "RUN" and dict(args.threshold) == expected


@pytest.mark.slow
def test_a_class_keeps_its_own_threshold_everywhere(trained, scenes, tmp_path):
    run, photo = shutil.copytree(trained, tmp_path / "run"), scenes / "images/val_001.png"
    everything, classes = Run(run).predict(photo), Run(run).classes
    index = int(everything.pred_classes[0])
    count = int((everything.pred_classes == index).sum())
    assert main(["export", str(run), "--threshold", "0.99", f"{classes[index]}=0.01"]) == 0
    assert main(["export", str(run), "--threshold", "no such class=0.2"]) == 2
    onnx = Run(run).export("onnx")
    for model in (run, run / "merged_best", onnx):
        assert Run(model).thresholds == dict.fromkeys(classes, 0.99) | {classes[index]: 0.01}
    detect = runpy.run_path(str(onnx / "infer.py"))["Detector"]()
    assert predict(run, [photo], tmp_path / "out") == 0
    assert [row["class"] for row in table(tmp_path / "out/detections.csv")] == [
        classes[index]
    ] * count
    assert len(detect(photo)) == len(Run(run).predict(photo, Run(run).thresholds)) == count
    assert len(detect(photo, 0.99)) == 0


@pytest.mark.slow
def test_python_predicts_on_a_folder_and_a_notebook_shows_it(trained, scenes, tmp_path):
    photos = [shutil.copy(path, tmp_path) for path in sorted(scenes.glob("images/val_*"))[:2]]
    run = Run(trained)
    found = run.predict(tmp_path, 0.1)
    assert [str(each.file) for each in found] == photos and isinstance(found[0], Instances)
    assert found[1].scores.tolist() == run.predict(photos[1], 0.1).scores.tolist() != []
    assert predict(trained, photos[:1], tmp_path / "out", "--threshold", "0.1") == 0
    (tmp_path / "shown.png").write_bytes(pickle.loads(pickle.dumps(found[0]))._repr_png_())
    assert np.array_equal(
        Image.open(tmp_path / "shown.png"), Image.open(tmp_path / "out/val_001.png")
    )
    frame = run._repr_html_()
    assert frame.count("<") == 2 and "&lt;html" in frame


@pytest.mark.slow
def test_train_takes_the_flags_arguments(scenes, tmp_path):
    sizes = (
        "INPUT.MIN_SIZE_TRAIN",
        "INPUT.MIN_SIZE_TEST",
        "SOLVER.IMS_PER_BATCH",
        "SOLVER.MAX_ITER",
    )
    options = {key: value for key, value in TINY.items() if key not in sizes}
    run = train(CONFIG, scenes, tmp_path, options, epochs=0.5, image_size=48, batch_size=4)
    assert (
        run.summary["steps"] == 3 and "MIN_SIZE_TEST: 48" in (tmp_path / "config.yaml").read_text()
    )
    with pytest.raises(UserError, match=r"^`image_size` 48 conflicts"):
        train(CONFIG, scenes, tmp_path / "other", TINY, image_size=48)
