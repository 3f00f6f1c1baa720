"""Run a trained model on images."""

import io
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.data.transforms import ResizeShortestEdge
from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from detectron2.structures import Instances
from PIL import Image
from tqdm import tqdm

from .data.images import IMAGE_SUFFIXES, read_rgb
from .drawing import draw_detections
from .engine.checkpoints import Checkpoint, RunFolder
from .engine.trained import calibrated, checkpoint_path
from .errors import UserError
from .export.merged import stock_config, stock_detector
from .files import require_empty, write_atomically, write_json
from .pretrained import read_file

logger = logging.getLogger(__name__)


class Predictor:
    """Detects with a run folder, a merged/ folder or a checkpoint, on CUDA if there is any."""

    def __init__(self, source: str | Path, device: str | None = None) -> None:
        source = Path(source)
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        merged = [folder / "model.pth" for folder in (source / "merged", source)]
        path = next(filter(Path.is_file, merged), None) or checkpoint_path(source)
        if path == merged[0] and not RunFolder(source).summary.exists():
            logger.warning(f"{source} is unfinished: using its merged/, which may lag behind.")
        content = read_file(path)
        if Checkpoint.recognises(content):
            self.model, cfg = calibrated(Checkpoint.load(path, content), device).detector(device)
            self.classes: list[str] = cfg.DATASETS.CLASSES
        elif isinstance(content, dict) and "repadapter" in content:
            cfg = stock_config(yaml.safe_load(path.with_name("config.yaml").read_bytes()))
            cfg.MODEL.DEVICE = device
            self.model = stock_detector(cfg, content["model"])
            self.classes = content["repadapter"]["classes"]
        else:
            raise UserError(f"{path} is neither a checkpoint nor a merged model of this package.")
        self._is_bgr = cfg.INPUT.FORMAT == "BGR"
        self._resize = ResizeShortestEdge(cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)

    @torch.no_grad()
    def __call__(self, image: str | Path | np.ndarray) -> Instances:
        """Detections in the image's own pixels, from a file or an (H, W, 3) uint8 RGB array."""
        pixels = image if isinstance(image, np.ndarray) else read_rgb(image)
        resized = self._resize.get_transform(pixels).apply_image(pixels)
        tensor = torch.tensor(resized).permute(2, 0, 1).float()
        height, width = pixels.shape[:2]
        item = {
            "image": tensor.flip(0) if self._is_bgr else tensor,
            "height": height,
            "width": width,
        }
        return self.model([item])[0]["instances"].to("cpu")


def predict_files(
    source: str | Path, images: Iterable[str | Path], output: str | Path, threshold: float = 0.5
) -> list[dict[str, Any]]:
    """Write a picture of each image's detections above `threshold`, and all to results.json."""
    output = Path(output)
    if not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}; it must lie between 0 and 1.")
    require_empty(output)
    files = picture_names(images)
    predictor = Predictor(source)
    results, skipped = [], 0
    for number, (name, path) in enumerate(tqdm(files.items(), "Predicting", unit="image"), 1):
        try:
            pixels = read_rgb(path)
        except UserError as error:
            logger.warning(f"{error}. Skipped.")
            skipped += 1
            continue
        found = predictor(pixels)
        for entry in instances_to_coco_json(found, number):
            label = predictor.classes[entry["category_id"]]
            results.append({**entry, "file_name": str(path), "category_name": label})
        sure = found[found.scores >= threshold]
        save_image(draw_detections(Image.fromarray(pixels), sure, predictor.classes), output / name)
    if skipped == len(files):
        raise UserError("None of the images could be read.")
    write_json(output / "results.json", results)
    logger.info(f"Wrote {len(files) - skipped} pictures and results.json to {output}")
    return results


def picture_names(images: Iterable[str | Path]) -> dict[Path, Path]:
    """Each input file by the name of its picture: its own, numbered if that is taken."""
    files: dict[Path, Path] = {}
    taken = set()
    for given in map(Path, images):
        inside = (p for p in sorted(given.rglob("[!.]*")) if p.suffix.lower() in IMAGE_SUFFIXES)
        for path in inside if given.is_dir() else [given]:
            own = path.relative_to(given) if given.is_dir() else Path(path.name)
            name = own = own if own.suffix.lower() in IMAGE_SUFFIXES else Path(f"{own}.png")
            copy = 1
            while str(name).casefold() in taken:
                copy += 1
                name = own.with_stem(f"{own.stem} ({copy})")
            taken.add(str(name).casefold())
            files[name] = path
    if not files:
        raise UserError(f"Found no images ({', '.join(sorted(IMAGE_SUFFIXES))}).")
    return files


def save_image(picture: Image.Image, path: Path) -> None:
    buffer = io.BytesIO()
    picture.save(buffer, Image.registered_extensions()[path.suffix.lower()])
    write_atomically(path, buffer.getbuffer())
