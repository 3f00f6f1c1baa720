"""Detect objects with the model.onnx beside this file. Needs onnxruntime, NumPy and Pillow.

    python infer.py [--threshold T] IMAGE...     prints a JSON list of COCO-style results

    from infer import Detector
    detect = Detector()
    for found in detect("photo.jpg"):            # or a PIL image, or an RGB array
        print(found["category_name"], found["score"], found["bbox"])

`bbox` is x, y, width, height in the upright image's pixels. With masks, `mask` is a boolean array
whose top left pixel lies at `mask_corner`. The class `Detector` is at the end of this file.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .base_detector import BaseDetector, argument_parser, print_results
from .detections import Detections, one_part_masks

#: Those that are installed are used, in this order.
PREFERRED_PROVIDERS = (
    "CUDAExecutionProvider",
    "ROCMExecutionProvider",
    "DmlExecutionProvider",
    "CPUExecutionProvider",
)


class Detector(BaseDetector):
    """Runs the model in `folder` on onnxruntime's `providers`, by default a GPU's if it has one."""

    def __init__(
        self, folder: str | Path = Path(__file__).parent, providers: Sequence[Any] | None = None
    ) -> None:
        self.settings = json.loads(Path(folder, "model.json").read_bytes())
        if not providers:
            installed = onnxruntime.get_available_providers()
            providers = [name for name in PREFERRED_PROVIDERS if name in installed]
        model = str(Path(folder, "model.onnx"))
        self.session = onnxruntime.InferenceSession(model, providers=providers)

    def run_model(self, image: np.ndarray) -> Detections:
        boxes, scores, classes, *mask_probs = self.session.run(None, {"image": image})
        masks = one_part_masks(boxes, mask_probs[0]) if mask_probs else None
        return Detections(boxes, scores, classes, masks)


if __name__ == "__main__":
    parser = argument_parser()
    parser.add_argument(
        "--provider",
        action="append",
        help="such as CPUExecutionProvider; may be repeated (default: a GPU's if there is one)",
    )
    args = parser.parse_args()
    print_results(Detector(providers=args.provider), args.images, args.threshold)
