"""Tell a user who types Ultralytics' words what they are here."""

from collections.abc import Sequence

COMMANDS = {
    "val": "repadapter evaluate RUN --output OUT",
    "detect": "repadapter train --data DIR",
    "segment": "repadapter train --data DIR",
}
ARGUMENTS = {
    "data": "--data DIR",
    "model": "--weights SOURCE to train from, or RUN as the first argument",
    "epochs": "--epochs N",
    "time": "--minutes M",
    "imgsz": "--image-size PX",
    "img": "--image-size PX",
    "batch": "--batch-size N",
    "project": "--output DIR",
    "name": "--output DIR",
    "resume": "--resume",
    "conf": "--threshold T in predict and export, or TEST.THRESHOLD T",
    "conf-thres": "--threshold T in predict and export, or TEST.THRESHOLD T",
    "iou": "MODEL.ROI_HEADS.NMS_THRESH_TEST IOU",
    "max_det": "TEST.DETECTIONS_PER_IMAGE N",
    "source": "SOURCES, after RUN",
    "format": "--format NAME",
    "int8": "--int8",
    "save_txt": "--labels yolo",
    "device": "MODEL.DEVICE in train and --device elsewhere, such as cpu or cuda",
    "lr0": "SOLVER.BASE_LR",
    "optimizer": "SOLVER.OPTIMIZER",
    "patience": "SOLVER.PATIENCE",
    "freeze": "MODEL.BACKBONE.FREEZE_AT",
    "workers": "DATALOADER.NUM_WORKERS",
    "seed": "SEED",
}


def ultralytics_hints(words: Sequence[str]) -> list[str]:
    """Return a line for each `name=value` or `--name` among `words` that Ultralytics has."""
    hints = []
    for word in words:
        name = word.partition("=")[0].removeprefix("--")
        if name in ARGUMENTS and name != word:
            hints.append(f"Instead of {word}, use {ARGUMENTS[name]}.")
    return hints
