"""Compare Rep-Adapter with fine-tuning on VOC2007, with the paper's recipe scaled down.

    DETECTRON2_DATASETS=DIR OMP_NUM_THREADS=1 python benchmarks/voc_comparison.py OUTPUT

Learning rates are chosen on one half of the validation images, and the other half is reported.
Run the command again to resume: finished runs are skipped, and a stopped one goes on.
"""

import os

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the command line does.

import json
from dataclasses import dataclass
from pathlib import Path

import repadapter_d2
from repadapter_d2.utils.errors import Diverged

CONFIG = "PascalVOC-Detection/faster_rcnn_R_18_FPN_small.yaml"
LEARNING_RATES = [0.0025, 0.0075, 0.0225]
SEEDS = [1, 2, 3]
#: Inside the output folder, the two halves of VOC's `val` go by these names.
TUNING_HALF, REPORTED_HALF = "voc_2007_val", "voc_2007_test"

METHODS = {
    "finetune": {"MODEL.TRANSFER.METHOD": "finetune"},
    "rep_adapter": {"MODEL.TRANSFER.METHOD": "rep_adapter"},
    "default": {
        "MODEL.TRANSFER.METHOD": "finetune",
        "MODEL.RESNETS.NORM": "FrozenBN",
        "MODEL.BACKBONE.FREEZE_AT": 2,
    },
    "frozen": {"MODEL.TRANSFER.METHOD": "frozen"},
}


@dataclass
class Result:
    method: str
    learning_rate: float
    seed: int
    #: A run that diverged keeps these zeros.
    tuning_ap: float = 0.0
    ap: float = 0.0
    ap50: float = 0.0
    minutes: float = 0.0


def split_validation_images(voc: Path, datasets: Path) -> None:
    """Link VOC2007 into `datasets`, with alternate images of its `val` as `val` and `test`."""
    lists = datasets / "VOC2007/ImageSets/Main"
    lists.mkdir(parents=True, exist_ok=True)
    for name in ("Annotations", "JPEGImages", "ImageSets/Main/train.txt"):
        link = datasets / "VOC2007" / name
        link.unlink(missing_ok=True)
        link.symlink_to(voc / name)
    images = (voc / "ImageSets/Main/val.txt").read_text().split()[:1000]
    (lists / "val.txt").write_text("\n".join(images[0::2]))
    (lists / "test.txt").write_text("\n".join(images[1::2]))


def run(output: Path, method: str, learning_rate: float, seed: int) -> Result:
    """Train and score one model, or read its result if that is saved."""
    folder = output / f"{method}_{learning_rate:g}_seed{seed}"
    saved = folder / "result.json"
    if saved.exists():
        return Result(**json.loads(saved.read_text()))
    options = METHODS[method] | {
        "SOLVER.BASE_LR": learning_rate,
        "SEED": seed,
        "DATASETS.TEST": (TUNING_HALF, REPORTED_HALF),
    }
    result = Result(method, learning_rate, seed)
    try:
        trained = repadapter_d2.train(CONFIG, output=folder, options=options, resume=True)
    except Diverged as error:
        print(error)
    else:
        tuning, reported = (
            json.loads((folder / f"inference/{half}_scores.json").read_text())["bbox"]
            for half in (TUNING_HALF, REPORTED_HALF)
        )
        result.tuning_ap, result.ap, result.ap50 = tuning["AP"], reported["AP"], reported["AP50"]
        result.minutes = trained.summary["seconds"] / 60
    saved.write_text(json.dumps(vars(result)))
    return result
