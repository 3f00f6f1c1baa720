"""Small COCO and VOC folders with known content."""

import json
import zlib
from pathlib import Path

import numpy as np
from detectron2.data import DatasetCatalog
from PIL import Image

WIDTH, HEIGHT = 80, 60
CLASSES = ["bolt", "nut"]
TRAIN, VAL = range(4), range(4, 6)


def objects_of(index):
    """Each object's class and x0, y0, x1, y1."""
    return [("bolt", [3 + index, 5, 30, 25 + index]), ("nut", [40, 20 + index, 70 - index, 55])]


def expected(indices):
    return [objects_of(index) for index in indices]


def loaded(cfg, key):
    """The registered records of cfg.DATASETS[key], in the form of `expected`."""
    return [
        [(cfg.DATASETS.CLASSES[x["category_id"]], x["bbox"]) for x in record["annotations"]]
        for record in DatasetCatalog.get(cfg.DATASETS[key][-1])
    ]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        content = json.dumps(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_image(path, size=(WIDTH, HEIGHT), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(zlib.crc32(path.stem.encode())).integers(
        0, 256, (size[1], size[0], 3), dtype=np.uint8
    )
    Image.fromarray(pixels).save(path, **options)


def write_images(folder, indices):
    for index in indices:
        write_image(folder / f"p{index}.jpg")


def coco_document(indices, prefix=""):
    images, annotations = [], []
    for index in indices:
        name = f"{prefix}p{index}.jpg"
        images.append({"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT})
        for name, (x0, y0, x1, y1) in objects_of(index):
            annotation = {
                "id": len(annotations) + 1,
                "image_id": index,
                "category_id": CLASSES.index(name) + 1,
                "bbox": [x0, y0, x1 - x0, y1 - y0],
                "segmentation": [[x0, y0, x1, y0, x1, y1, x0, y1]],
                "area": (x1 - x0) * (y1 - y0),
                "iscrowd": 0,
            }
            annotations.append(annotation)
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES, 1)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, edit=lambda document: None):
    """train.json and val.json beside images/. `edit` changes the training document."""
    write_images(root / "images", [*TRAIN, *VAL])
    document = coco_document(TRAIN)
    edit(document)
    write(root / "train.json", document)
    write(root / "val.json", coco_document(VAL))
    return root


def voc_xml(index, objects=None):
    """`objects` are (class, box) or (class, box, difficult)."""
    nodes = "".join(
        f"<object><name>{name}</name><pose>Left</pose><truncated>0</truncated>"
        f"<difficult>{int(any(difficult))}</difficult><bndbox><xmin>{x0 + 1}</xmin>"
        f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, (x0, y0, x1, y1), *difficult in (objects or objects_of(index))
    )
    size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
    return f"<annotation><filename>p{index}.jpg</filename>{size}\n{nodes}</annotation>"


def write_xml(folder, indices):
    for index in indices:
        write(folder / f"p{index}.xml", voc_xml(index))


def write_voc(root, **splits):
    for split, indices in (splits or {"train": TRAIN, "val": VAL}).items():
        write_images(root / "JPEGImages", indices)
        write_xml(root / "Annotations", indices)
        write(root / f"ImageSets/Main/{split}.txt", "".join(f"p{i}\n" for i in indices))
    return Path(root)
