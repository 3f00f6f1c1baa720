"""`repadapter predict`: a picture of each image's detections, and all of them as COCO results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detectron2.evaluation.coco_evaluation import instances_to_coco_json
from PIL import Image
from tqdm import tqdm

from ..data.images import IMAGE_SUFFIXES, read_rgb
from ..drawing import draw_detections
from ..errors import UserError
from ..files import require_empty, save_image, write_json
from ..logs import logger
from .single import Predictor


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
