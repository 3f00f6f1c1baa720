"""Read Cityscapes from its instanceIds maps, which are also what the official score reads."""

from pathlib import Path

import numpy as np

from ..images import map_with_progress, open_image
from ..masks import mask_extent
from ..problems import Problems
from ..samples import Label, Sample, Source, Split
from .parsing import BAD_FILE

# The label ids that the instance benchmark scores.
CLASSES = {24: "person", 25: "rider", 26: "car", 27: "truck", 28: "bus"}
CLASSES |= {31: "train", 32: "motorcycle", 33: "bicycle"}
# An object's pixels hold label id * 1000 + its number; a group's hold the bare label id.
FIRST_OBJECT_ID = 1000


def read(source: Source, problems: Problems) -> Split:
    samples = []
    for image in sorted(source.image_folders[0].glob("*/[!.]*_leftImg8bit.png")):
        name = image.name.replace("_leftImg8bit", "_gtFine_instanceIds")
        id_map = source.labels / image.parent.name / name
        samples.append(Sample(id_map, image.name, image.name, image, None))
    id_maps = [sample.label_file for sample in samples]
    for path in sorted(set(source.labels.glob("*/[!.]*_gtFine_instanceIds.png")) - set(id_maps)):
        problems.refuse("Missing images", f"{path}: no frame in {source.image_folders[0]}")
    results = map_with_progress(_read_id_map, id_maps, "Reading masks")
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, str):
            problems.refuse(BAD_FILE, f"{sample.label_file}: {result}")
        else:
            sample.size, sample.labels = result
    return Split(source, samples, list(CLASSES.values()))


def _read_id_map(path: Path) -> tuple[tuple[int, int], list[Label]] | str:
    try:
        with open_image(path) as image:
            ids = np.asarray(image)
    except (OSError, ValueError, SyntaxError) as error:
        return str(error)
    if ids.ndim != 2:
        return "it should have one channel of ids"
    # One pass finds the runs of all objects; a mask for each would cost a pass for each.
    pixels = ids.ravel(order="F")
    edges = np.concatenate([[0], np.flatnonzero(pixels[1:] != pixels[:-1]) + 1, [pixels.size]])
    run_ids = pixels[edges[:-1]]
    labels = []
    for instance in np.unique(run_ids).tolist():
        is_group = instance < FIRST_OBJECT_ID
        if name := CLASSES.get(instance if is_group else instance // FIRST_OBJECT_ID):
            runs = np.flatnonzero(run_ids == instance)
            bounds = np.stack([edges[runs], edges[runs + 1]], axis=1).ravel()
            counts = np.trim_zeros(np.diff(bounds, prepend=0, append=pixels.size), "b")
            mask = {"size": list(ids.shape), "counts": counts.tolist()}
            box = mask_extent(mask) or [0, 0, 0, 0]
            labels.append(Label(f"instance {instance}", name, box, mask, crowd=is_group))
    return (ids.shape[1], ids.shape[0]), labels
