"""Generated street scenes in Cityscapes' layout, since the real ones may not be passed on."""

import json
import random
from pathlib import Path

import numpy as np
from cityscapesscripts.helpers.annotation import Annotation
from cityscapesscripts.helpers.labels import name2label
from cityscapesscripts.preparation.json2instanceImg import createInstanceImage
from PIL import Image, ImageDraw


def write_cityscapes(root, train=8, val=4, size=(256, 128), seed=0):
    """Write `root/cityscapes`; `root` is what DETECTRON2_DATASETS should name.

    Each frame has overlapping objects, a group, ignored regions and an object too small to score.
    """
    rng = random.Random(seed)
    for split, count in {"train": train, "val": val}.items():
        for index in range(count):
            city = f"{split}town{'ab'[index % 2]}"
            _write_frame(Path(root, "cityscapes"), split, city, index, _scene(rng, *size), size)
    return Path(root)


def _scene(rng, width, height):
    def shape(label, x, y, w, h):
        corners = [(x + w / 4, y), (x + 3 * w / 4, y), (x + w, y + h), (x, y + h)]
        polygon = [[round(px * (width - 1)), round(py * (height - 1))] for px, py in corners]
        return {"label": label, "polygon": polygon}

    objects = [shape("sky", 0, 0, 1, 0.4), shape("road", 0, 0.4, 1, 0.6)]
    objects += [shape("cargroup", 0.05, 0.02, 0.25, 0.2), shape("caravan", 0.7, 0.02, 0.2, 0.2)]
    for slot, label in enumerate(rng.sample(["car", "car", "person", "bus", "bicycle"], 5)):
        x, y = 0.16 * slot + rng.uniform(0, 0.04), rng.uniform(0.25, 0.45)
        objects.append(shape(label, x, y, rng.uniform(0.16, 0.26), rng.uniform(0.25, 0.4)))
    objects.append(shape("person", 0.5, 0.05, 6 / width, 8 / height))
    return [*objects, shape("ego vehicle", 0.2, 0.88, 0.6, 0.12)]


def _write_frame(root, split, city, index, objects, size):
    images, labels = root / "leftImg8bit" / split / city, root / "gtFine" / split / city
    images.mkdir(parents=True, exist_ok=True)
    labels.mkdir(parents=True, exist_ok=True)
    stem = f"{city}_{index:06d}_000019"
    image = Image.new("RGB", size)
    for each in objects:
        colour = name2label[each["label"].removesuffix("group")].color
        ImageDraw.Draw(image).polygon([tuple(p) for p in each["polygon"]], colour, "white")
    image.save(images / f"{stem}_leftImg8bit.png")

    polygons = json.dumps({"imgWidth": size[0], "imgHeight": size[1], "objects": objects})
    (labels / f"{stem}_gtFine_polygons.json").write_text(polygons)
    annotation = Annotation()
    annotation.fromJsonText(polygons)
    ids = np.asarray(createInstanceImage(annotation, "ids")).astype(np.uint16)
    Image.fromarray(ids).save(labels / f"{stem}_gtFine_instanceIds.png")
    label_ids = np.where(ids < 1000, ids, ids // 1000).astype(np.uint8)
    Image.fromarray(label_ids).save(labels / f"{stem}_gtFine_labelIds.png")
