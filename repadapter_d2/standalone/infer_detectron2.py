"""Detect objects with the model.pth beside this file, in stock Detectron2.

It adds what Detectron2 cannot take from config.yaml: the run's tiles, pixel range, bands, NMS
across classes and threshold.

    python infer.py [--threshold T] IMAGE...     prints a JSON list of COCO-style results

    from infer import Detector
    detect = Detector()
    for found in detect("photo.jpg"):            # or a PIL image, or an RGB array
        print(found["category_name"], found["score"], found["bbox"])

`bbox` is x, y, width, height in the upright image's pixels. With masks, `mask` is a boolean array
whose top left pixel lies at `mask_corner`. The class `Detector` is at the end of this file.
"""

from pathlib import Path

import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import GeneralizedRCNN, build_model

from .base_detector import BaseDetector, argument_parser, print_results
from .detections import Detections, one_part_masks


class Detector(BaseDetector):
    """Runs the model in `folder` on `device`, by default CUDA if there is any."""

    def __init__(
        self, folder: str | Path = Path(__file__).parent, device: str | None = None
    ) -> None:
        cfg = get_cfg()
        cfg.merge_from_file(str(Path(folder, "config.yaml")))
        content = torch.load(Path(folder, "model.pth"), weights_only=True)
        self.model = build_model(cfg)
        self.model.load_state_dict(content["model"])
        self.model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        sizes = {"short_side": cfg.INPUT.MIN_SIZE_TEST, "longest_side": cfg.INPUT.MAX_SIZE_TEST}
        self.settings = {**content["repadapter"], "resize": sizes}

    @torch.no_grad()
    def run_model(self, image: np.ndarray) -> Detections:
        inputs = [{"image": torch.from_numpy(image)}]
        if isinstance(self.model, GeneralizedRCNN):  # Its masks stay small until they are needed.
            found = self.model.inference(inputs, do_postprocess=False)[0].to("cpu")
        else:
            found = self.model(inputs)[0]["instances"].to("cpu")
        boxes, masks, keypoints = found.pred_boxes.tensor.numpy(), None, None
        if found.has("pred_masks"):
            masks = one_part_masks(boxes, found.pred_masks[:, 0].numpy())
        if found.has("pred_keypoints"):
            keypoints = found.pred_keypoints.numpy()
        return Detections(boxes, found.scores.numpy(), found.pred_classes.numpy(), masks, keypoints)


if __name__ == "__main__":
    parser = argument_parser()
    parser.add_argument("--device", help="cpu or cuda (default: cuda if there is any)")
    args = parser.parse_args()
    print_results(Detector(device=args.device), args.images, args.threshold)
