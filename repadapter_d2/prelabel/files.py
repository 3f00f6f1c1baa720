"""`repadapter predict`: pictures of the detections, COCO results, and labels to correct."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from detectron2.structures import Instances
from PIL import Image

from ..data.formats.detect import FORMATS
from ..data.images import IMAGE_SUFFIXES
from ..data.masks import mask_extent
from ..data.samples import Label, Sample
from ..predict.model import coco_results
from ..predict.predictor import Predictor
from ..utils.drawing import draw_detections
from ..utils.errors import UserError
from ..utils.files import require_empty, save_image, write_atomically, write_json
from ..utils.logs import logger
from ..utils.progress import ProgressBar
from .video import VIDEO_SUFFIXES, predict_video

SUFFIXES = (*IMAGE_SUFFIXES, *VIDEO_SUFFIXES)


def predict_files(
    source: str | Path,
    images: Iterable[str | Path],
    output: str | Path,
    threshold: float | None = None,
    *,
    labels: str | None = None,
    tile: int | None = None,
    device: str | None = None,
    pictures: bool = True,
) -> list[dict[str, Any]]:
    """Write all detections to results.json, and those from `threshold` as pictures and labels."""
    output = Path(output)
    if threshold is not None and not 0 <= threshold <= 1:
        raise UserError(f"The threshold is {threshold}; it must lie between 0 and 1.")
    if labels and not hasattr(FORMATS.get(labels), "write"):
        raise UserError(f"Labels cannot be written as {labels}; choose coco, yolo or labelme.")
    require_empty(output)
    files = output_names(images)
    predictor = Predictor(source, device, tile)
    threshold = predictor.threshold if threshold is None else threshold
    results, samples, stems, unread, unwritten = [], [], set[str](), 0, []
    for number, (name, path) in enumerate(ProgressBar(files.items(), "Predicting", unit="file"), 1):
        try:
            if path.suffix.lower() in VIDEO_SUFFIXES:
                predict_video(predictor, path, output / name, threshold, pictures)
                continue
            pixels = predictor.read(path)
        except (UserError, OSError) as error:
            logger.warning(f"Skipping {path}. {error}")
            unread += 1
            continue
        found = predictor.inference_model(pixels)
        for entry in coco_results(found, number):
            label = predictor.classes[entry["category_id"]]
            results.append({**entry, "file_name": str(path), "category_name": label})
        sure = found[found.scores >= threshold]
        try:
            if labels:
                # Each image needs a label file of its own, which is named by its stem.
                copy = free_name(Path(name.stem), "", stems).name + name.suffix
                write_atomically(output / "dataset/images" / copy, path.read_bytes())
                samples.append(as_sample(copy, sure, predictor.classes))
            if pictures:
                picture = draw_detections(Image.fromarray(pixels), sure, predictor.classes)
                save_image(picture, output / name)
        except (UserError, OSError, ValueError) as error:
            unwritten.append(f"{path}: {error}")
    if unread == len(files):
        raise UserError("None of the files could be read.")
    write_json(output / "results.json", results)
    if labels and samples:
        FORMATS[labels].write(output / "dataset", samples, predictor.classes)
    if unwritten:
        raise UserError(
            f"results.json is whole, but {len(unwritten)} pictures failed. {unwritten[0]}"
        )
    logger.info(
        f"Wrote {len(files) - unread} files' results to {output}, at threshold {threshold:g}."
    )
    return results


def as_sample(name: str, found: Instances, classes: list[str]) -> Sample:
    sample = Sample(Path(), name, name, None, found.image_size[::-1])
    for index, (box, label) in enumerate(
        zip(found.pred_boxes.tensor.tolist(), found.pred_classes, strict=True)
    ):
        outline = None
        if found.has("pred_masks"):
            x0, y0, x1, y1 = box
            outline = found.pred_masks.polygons(index) or [[x0, y0, x1, y0, x1, y1, x0, y1]]
            box = mask_extent(outline) or box
        sample.labels.append(Label("", classes[label], [round(value, 2) for value in box], outline))
    return sample


def output_names(images: Iterable[str | Path]) -> dict[Path, Path]:
    """Each input file by the name of its picture: its own, numbered if that is taken."""
    files: dict[Path, Path] = {}
    taken, others = set[str](), Counter[str]()
    for given in map(Path, images):
        inside = [path for path in sorted(given.rglob("[!.]*")) if path.is_file()]
        others.update(path.suffix.lower() for path in inside if path.suffix.lower() not in SUFFIXES)
        for path in (
            [p for p in inside if p.suffix.lower() in SUFFIXES] if given.is_dir() else [given]
        ):
            own = path.relative_to(given) if given.is_dir() else Path(path.name)
            known, is_video = own.suffix.lower() in SUFFIXES, own.suffix.lower() in VIDEO_SUFFIXES
            suffix = ".mp4" if is_video else own.suffix if known else ".png"
            if own.parts[0].casefold() == "dataset":  # Where --labels puts its clean copies.
                own = Path("pictures", own)
            files[free_name(own.with_suffix("") if known else own, suffix, taken)] = path
    if others:
        kinds = ", ".join(f"{count} {suffix or 'other'}" for suffix, count in others.most_common(5))
        logger.info(f"Passing over files that are not read as images or videos: {kinds}")
    if not files:
        raise UserError(f"Found no images or videos ({', '.join(SUFFIXES)}).")
    return files


def free_name(stem: Path, suffix: str, taken: set[str]) -> Path:
    """As valid UTF-8, with room for a number and an ending within a file system's 255 bytes."""
    short, copy = (
        stem.name.encode(errors="replace").replace(b"?", b"_")[:200].decode(errors="ignore"),
        1,
    )
    name = stem.with_name(short + suffix)
    while str(name).casefold() in taken:
        copy += 1
        name = stem.with_name(f"{short} ({copy}){suffix}")
    taken.add(str(name).casefold())
    return name
