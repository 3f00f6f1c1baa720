"""Each repair gives the clean data back, and each refusal names the file, entry and cause."""

import contextlib
import json
import os
import random
import re

import numpy as np
import pytest
from detectron2.data import DatasetCatalog
from PIL import Image
from pycocotools import mask as mask_util

from repadapter_d2.data import check_folder
from repadapter_d2.data.masks import mask_extent
from repadapter_d2.utils.errors import UserError

from .folders import (
    CLASSES,
    HEIGHT,
    TRAIN,
    WIDTH,
    coco_document,
    expected,
    loaded,
    voc_xml,
    write,
    write_coco,
    write_image,
    write_voc,
)
from .predictions import bitmask, prepared, score


def every(section, **changes):
    """An edit of all entries. A callable is given the entry, and None deletes the field."""

    def edit(document, which=slice(None)):
        for entry in document[section][which]:
            for key, change in changes.items():
                entry[key] = change(entry) if callable(change) else change
                if entry[key] is None:
                    del entry[key]

    return edit


def second(section, **changes):
    return lambda document: every(section, **changes)(document, slice(1, 2))


def added(section, **changes):
    return lambda document: document[section].append({**document[section][0], **changes})


def corners(annotation):
    x, y, width, height = annotation["bbox"]
    return [x, y, x + width, y + height]


def centred(annotation):
    x, y, width, height = annotation["bbox"]
    return [x + width / 2, y + height / 2, width, height]


def as_rle(annotation):
    [rle] = mask_util.frPyObjects(annotation["segmentation"], HEIGHT, WIDTH)
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def as_pairs(annotation):
    return np.reshape(annotation["segmentation"], (-1, 2)).tolist()


def swap_category_ids(document):
    every("categories", id=lambda x: 10 - x["id"])(document)
    every("annotations", category_id=lambda x: 10 - x["category_id"])(document)


def assert_clean(root, warning, masks=False):
    files = {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    warnings = check_folder(root, masks).warnings
    assert len(warnings) == bool(warning), warnings
    assert not warning or re.search(warning, warnings[0]), warnings
    cfg = prepared(root, masks)
    assert cfg.DATASETS.CLASSES == CLASSES
    assert loaded(cfg, "TRAIN") == expected(TRAIN)
    assert files == {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}
    return cfg


def refusal(root, masks=False):
    with pytest.raises(UserError) as caught:
        check_folder(root, masks)
    return str(caught.value).replace("\n", " ")


COCO_REPAIRS = [
    (every("annotations", id=None, area=None, iscrowd=None), None),
    (every("annotations", iscrowd="false", bbox=lambda x: [str(v) for v in x["bbox"]]), None),
    (every("annotations", image_id=lambda x: str(x["image_id"])), None),
    (every("annotations", category_id=lambda x: float(x["category_id"])), None),
    (every("annotations", segmentation=as_rle), None),
    (every("annotations", segmentation=as_pairs), None),
    (every("annotations", segmentation=lambda x: x["segmentation"][0]), None),
    (every("images", file_name=lambda x: "D:\\job\\" + x["file_name"].upper()), None),
    (swap_category_ids, None),
    (every("annotations", id=0), r"Duplicate annotation ids.*\(7\).*train.json"),
    (second("annotations", bbox=None), "no bbox.*p0.jpg, annotation 2"),
    (second("annotations", bbox=[70, 55, -30, -35]), "reversed"),
    (second("annotations", segmentation=[[70, 55, 40, 20]]), "Two-point"),
    (second("annotations", segmentation=lambda x: [*x["segmentation"], [1, 1]]), "parts"),
    (second("images", width=None), "no listed size.*p1.jpg"),
    (added("annotations", id=99, bbox=[9, 9, 0, 4]), "no size.*annotation 99"),
    (added("annotations", id=99, bbox=[90, 9, 5, 5]), "outside"),
    (added("annotations", id=99, segmentation=[[5, 5, 5, 5, 5, 5]]), "no pixel"),
    (added("images"), "Duplicate image entries"),
    (added("categories", id=0, name="shapes"), "no objects.*'shapes'"),
]


@pytest.mark.slow
@pytest.mark.parametrize("edit, warning", COCO_REPAIRS)
def test_coco_repairs(tmp_path, edit, warning):
    cfg = assert_clean(write_coco(tmp_path, edit), warning, masks=True)
    for record in DatasetCatalog.get(cfg.DATASETS.TRAIN[0]):
        for annotation in record["annotations"]:
            x0, y0, x1, y1 = map(int, annotation["bbox"])
            mask = bitmask(annotation, record)
            assert mask[y0:y1, x0:x1].all() and mask.sum() == (x1 - x0) * (y1 - y0)
    cfg.DATASETS.TEST = cfg.DATASETS.TRAIN
    assert [scores["AP"] for scores in score(cfg).values()] == [100, 100]


COCO_REFUSALS = [
    (second("annotations", category_id=42), "annotation 2: category_id 42"),
    (second("annotations", image_id=42), "annotation 2 has image_id 42"),
    (second("annotations", bbox=[1, 2, 3]), "annotation 2: 'bbox'"),
    (second("annotations", bbox=[1, 2, 3, float("nan")]), "annotation 2: 'bbox'.*nan"),
    (second("annotations", iscrowd="maybe"), "annotation 2: 'iscrowd'"),
    (second("annotations", segmentation=[]), "annotation 2: it has no mask"),
    (second("annotations", segmentation=[[1, 2, 3, 4, 5]]), "annotation 2: a polygon"),
    (second("annotations", segmentation=[[0, 0, 1e9, 0, 9, 9]]), "far outside"),
    (second("annotations", segmentation=[[0, 0, 0.5, 0, 1, 1]]), "fractions"),
    (second("annotations", segmentation={"size": [60, 80], "counts": [9, 9]}), "do not fill"),
    (second("annotations", segmentation={"size": [80, 60], "counts": [9, 4791]}), "RLE 'size'"),
    (every("annotations", segmentation=None), "no 'segmentation'"),
    (every("annotations", iscrowd=True), "iscrowd"),
    (every("annotations", bbox=corners), "two corners"),
    (every("annotations", bbox=corners, segmentation=None, area=None), "two corners"),
    (every("annotations", bbox=centred), "not around its mask"),
    (every("annotations", bbox=[0.5, 0.5, 0.2, 0.2], segmentation=None), "normalised"),
    (second("images", id=0), "image 0 is p0.jpg and p1.jpg"),
    (second("images", file_name="other/p0.jpg"), "both lead to"),
    (second("images", width=160), "p1.jpg: listed as 160 x 60, but it is 80 x 60"),
    (second("categories", id=1), "category 1 is 'bolt' and 'nut'"),
    (lambda document: document.pop("categories"), "no 'categories'"),
    (lambda document: document["annotations"].clear(), "no usable objects"),
]


@pytest.mark.parametrize("edit, cause", COCO_REFUSALS)
def test_coco_refusals(tmp_path, edit, cause):
    message = refusal(write_coco(tmp_path, edit), masks=True)
    assert "train.json" in message and re.search(cause, message), message


def test_boxes_are_clipped_and_need_no_masks(tmp_path):
    write_coco(tmp_path, second("annotations", bbox=[-5, 20, 100, 35], segmentation="?"))
    assert "clipped" in check_folder(tmp_path, masks=False).warnings[0]
    assert loaded(prepared(tmp_path), "TRAIN")[0][1] == ("nut", [0, 20, 80, 55])


@pytest.mark.parametrize(
    "old, new, warning",
    [
        (r"(\d)</([xy])", r"\1.0 </\2", None),
        ("<pose>.*?</difficult>", "", None),
        ("<annotation>", '\ufeff<annotation xmlns="urn:example">', None),
        ("object>", "Object>", None),
        (">nut<", ">\r\n  nut\r\n<", None),
        ("p1.jpg", "p2.jpg", None),
        ("</pose>", "</pose><part><name>tip</name><bndbox><xmin>1</xmin></bndbox></part>", None),
        ("<size>.*</size>", "", "size.*p1.xml"),
        (">nut<", ">NUT<", "'NUT' as 'nut'.*p1.xml"),
        ("ymin>(.*?)</ymin(.*?)ymax>(.*?)</ymax", r"ymin>\3</ymin\2ymax>\1</ymax", "reversed"),
    ],
)
def test_voc_repairs(tmp_path, old, new, warning):
    write(write_voc(tmp_path) / "Annotations/p1.xml", re.sub(old, new, voc_xml(1)))
    assert_clean(tmp_path, warning)


def test_split_lists_as_people_save_them(tmp_path):
    lines = "\ufeffp0 \r\n\r\np1.jpg\r\nJPEGImages\\p2.JPG\r\np3.xml"
    write(write_voc(tmp_path) / "ImageSets/Main/train.txt", lines)
    assert_clean(tmp_path, None)


def test_single_letters_keep_their_case_and_numbers_stay_text(tmp_path):
    objects = [(name, [1, 1, 9, 9]) for name in ("k", "K", "007", "1e3", "ze\u0301")]
    write(write_voc(tmp_path) / "Annotations/p1.xml", voc_xml(1, objects))
    report = check_folder(tmp_path, masks=False)
    assert report.classes == ["007", "1e3", "K", "bolt", "k", "nut", "z\u00e9"]
    assert re.search(r"\n007 +1 +0\n1e3 ", report.as_text())


def test_exif_turns(tmp_path):
    exif = Image.Exif()
    exif[274] = 8
    write_image(write_coco(tmp_path) / "images/p1.jpg", (HEIGHT, WIDTH), exif=exif)
    assert_clean(tmp_path, None)
    write_image(tmp_path / "images/p1.jpg", exif=exif)
    assert re.search("EXIF.*p1.jpg", refusal(tmp_path))


def test_all_problems_are_listed_at_once(tmp_path, capsys):
    images = write_voc(tmp_path, train=range(6), val=[6, 7]) / "JPEGImages"
    for name, options in {"p0": {}, "p1": {"progressive": True}, "p2": {"format": "PNG"}}.items():
        write_image(images / f"{name}.jpg", **options)
        os.truncate(images / f"{name}.jpg", (images / f"{name}.jpg").stat().st_size - 200)
    (images / "p3.jpg").write_bytes(b"")
    Image.new("RGB", (WIDTH, HEIGHT)).save(images / "p4.jpg", "EPS")
    (images / "p5.jpg").unlink()
    (tmp_path / "Annotations/p6.xml").unlink()
    write(tmp_path / "Annotations/p7.xml", voc_xml(7).replace("<xmax>30", "<xmax>30,5"))
    message = refusal(tmp_path)
    for words in [*(f"p{i}.jpg" for i in range(6)), "line 1: p6.xml", "p7.xml: object 1: <xmax>"]:
        assert words in message
    assert capsys.readouterr().out == ""


def test_limits_are_refused_before_reading(tmp_path):
    os.truncate(write_coco(tmp_path) / "train.json", 2_100_000_000)
    write(tmp_path / "images/p4.jpg", b"P6 14000 12600 255\n")
    write(tmp_path / "images/p5.jpg", b"P6 90000 90000 255\n")
    message = refusal(tmp_path)
    assert "train.json: it has 2,100 MB, and the limit is 2,000 MB" in message
    assert message.count("limit of 175 million pixels") == 2


@pytest.mark.parametrize("entity", ['"&a;&a;&a;&a;"', 'SYSTEM "p2.xml"'])
def test_xml_entities_are_not_expanded(tmp_path, entity):
    doctype = f'<!DOCTYPE annotation [<!ENTITY a "nut"><!ENTITY b {entity}>]>'
    write(write_voc(tmp_path) / "Annotations/p1.xml", doctype + voc_xml(1).replace("nut", "&b;"))
    assert "p1.xml: it declares an XML entity" in refusal(tmp_path)


def test_random_masks_have_numpys_extent():
    rng = np.random.default_rng(0)
    for _ in range(200):
        mask = rng.random(rng.integers(1, 70, 2)) < rng.choice([0.002, 0.5, 0.998])
        mask[tuple(rng.integers(mask.shape))] = True
        rle = mask_util.encode(np.asfortranarray(mask))
        rows, columns = mask.nonzero()
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert mask_extent({**rle, "counts": rle["counts"].decode()}) == extent


@pytest.mark.slow
def test_random_damage_is_refused_or_scores_100(tmp_path):
    rng = random.Random(0)
    junk = [None, "", "x", "\0", -1, 0, 1.5, 10**400, 1e300, True, [], [[]], {}, [None] * 4]
    junk += [[[1, 2], [3]], {"size": [60, 80], "counts": "zz"}, [0, 0, 1e-9, 1e-9], "../" * 99]
    write_coco(tmp_path)
    accepted = 0
    for _ in range(150):
        document = coco_document([4, 5])
        entry = rng.choice(document[rng.choice(list(document))])
        entry[rng.choice(list(entry))] = rng.choice(junk)
        write(tmp_path / "val.json", json.dumps(document))
        with contextlib.suppress(UserError):
            results = score(prepared(tmp_path, masks=True))
            assert [scores["AP"] for scores in results.values()] == [100, 100], entry
            accepted += 1
    assert 20 < accepted < 130


@pytest.mark.slow
def test_random_damage_to_xml_never_crashes(tmp_path):
    rng = random.Random(0)
    write_voc(tmp_path)
    for _ in range(100):
        content = bytearray(voc_xml(1).encode())
        start = rng.choice([m.end() for m in re.finditer(b">", content)])
        content[start : start + rng.randrange(3)] = rng.choice([b"", b"-", b"9e999", b"\xff", b"<"])
        write(tmp_path / "Annotations/p1.xml", bytes(content))
        try:
            assert check_folder(tmp_path, masks=False).images == {"train": 4, "val": 2}
        except UserError as error:
            assert "p1.xml" in str(error)


@pytest.mark.parametrize(("pattern", "megabytes"), [("*.xml", 20), ("train.txt", 100)])
def test_oversized_voc_files_are_refused_by_their_size(tmp_path, pattern, megabytes):
    write_voc(tmp_path)
    path = min(tmp_path.rglob(pattern))
    with path.open("r+b") as file:
        file.truncate((megabytes + 1) * 10**6)
    with pytest.raises(UserError, match=f"{path.name}.*the limit is {megabytes} MB"):
        check_folder(tmp_path, False)
