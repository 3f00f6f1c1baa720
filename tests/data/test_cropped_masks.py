import copy
import pickle

import numpy as np
import pytest
import torch
from detectron2.data import DatasetMapper
from detectron2.structures import BitMasks, BoxMode, polygons_to_bitmask
from PIL import Image
from pycocotools import mask as mask_util

from repadapter_d2.config.defaults import default_config
from repadapter_d2.config.nodes import with_overrides
from repadapter_d2.data.cropped_masks import CroppedBitMasks, Patch, StackedBitMasks
from repadapter_d2.data.mapper import Mapper


def random_masks(draw, count, size=(40, 56)):
    """Ragged, often at the image's edge, and at times empty."""
    masks = np.zeros((count, *size), bool)
    for mask in masks:
        (top, bottom), (left, right) = (np.sort(draw.integers(-8, n + 8, 2).clip(0)) for n in size)
        mask[top:bottom, left:right] = draw.random(mask[top:bottom, left:right].shape) < 0.7
    return masks


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("seed", range(20))
def test_they_give_what_full_bitmaps_give(seed, stacked):
    draw = np.random.default_rng(seed)
    masks = random_masks(draw, 6)
    stock, rows = BitMasks(masks), torch.tensor(draw.integers(6, size=30))
    ours = pickle.loads(pickle.dumps(CroppedBitMasks([*map(Patch.around, masks)], masks.shape[1:])))
    if stacked:
        ours = StackedBitMasks.of(ours)
    for item in (rows, rows[:0], rows[:6] > 2, slice(1, 4), 3):
        assert ours[item].tensor.equal(stock[item].tensor)
    assert ours.nonempty().equal(stock.nonempty())
    assert ours.get_bounding_boxes().tensor.equal(stock.get_bounding_boxes().tensor)
    corners = np.sort(draw.uniform(-10, 66, (30, 2, 2)), axis=1).reshape(-1, 4)
    boxes = torch.tensor(corners).float()
    assert ours[rows].crop_and_resize(boxes, 14).equal(stock[rows].crop_and_resize(boxes, 14))


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_the_mapper_gives_the_stock_ones_objects_in_little_memory(tmp_path, seed, crop):
    size, draw = (400, 560), np.random.default_rng(seed)
    Image.new("RGB", size[::-1]).save(tmp_path / "a.png")
    record = {"file_name": str(tmp_path / "a.png"), "height": 400, "width": 560, "annotations": []}
    for index, small in enumerate(random_masks(draw, 30)):
        x, y = draw.integers(340, size=2).tolist()
        mask = np.zeros(size, np.uint8, order="F")
        mask[y : y + 40, x : x + 56] = small
        x, y = float(x), float(y)  # Detectron2's resize rounds integers down.
        shape = mask_util.encode(mask) if index % 3 else [[x, y, x + 56, y, x, y + 40]]
        box = {"bbox": [x, y, 56, 40], "bbox_mode": BoxMode.XYWH_ABS, "iscrowd": index == 4}
        record["annotations"].append({**box, "segmentation": shape, "category_id": index})
    settings = {"MODEL.MASK_ON": True, "INPUT.MASK_FORMAT": "bitmask", "INPUT.CROP.ENABLED": crop}
    settings |= {"INPUT.CROP.SIZE": [0.6, 0.6], "INPUT.MIN_SIZE_TRAIN": (300,)}
    cfg, results, before = with_overrides(default_config(), settings), [], copy.deepcopy(record)
    for mapper in (Mapper(cfg), DatasetMapper(cfg)):
        np.random.seed(seed)
        results.append(mapper(record)["instances"])
    ours, stock = results
    assert record == before and len(stock) > 5 and ours.gt_classes.equal(stock.gt_classes)
    assert ours.gt_boxes.tensor.equal(stock.gt_boxes.tensor)
    assert ours.gt_masks.tensor.equal(stock.gt_masks.tensor)
    assert len(pickle.dumps(ours.gt_masks)) < stock.gt_masks.tensor.numel() / 20


@pytest.mark.parametrize("seed", range(8))
def test_a_crop_after_the_resize_is_a_window_of_the_whole_image_and_its_masks(tmp_path, seed):
    columns, rows = np.meshgrid(np.arange(120), np.arange(80))  # Each pixel tells its position.
    Image.fromarray(np.dstack([columns, rows, rows]).astype(np.uint8)).save(tmp_path / "a.png")
    record = {"file_name": str(tmp_path / "a.png"), "height": 80, "width": 120, "annotations": []}
    for index in range(24):
        x, y = index % 6 * 20, index // 6 * 20
        bow_tie = [[x, y, x + 18, y + 18, x + 18, y, x, y + 18]]
        shape = bow_tie if index % 2 else mask_util.frPyObjects(bow_tie, 80, 120)[0]
        box = {"bbox": [x, y, 18, 18], "bbox_mode": BoxMode.XYWH_ABS}
        record["annotations"].append({**box, "segmentation": shape, "category_id": index})
    settings = {"MODEL.MASK_ON": True, "INPUT.MASK_FORMAT": "bitmask", "INPUT.FORMAT": "RGB"}
    settings |= {"INPUT.MIN_SIZE_TRAIN": (80,), "INPUT.RANDOM_FLIP": "none"}
    cfg = with_overrides(default_config(), settings | {"INPUT.CROP_FRACTION": 0.5})
    np.random.seed(seed)
    crop, whole = Mapper(cfg)(record), DatasetMapper(cfg)(record)

    x, y, _ = crop["image"][:, 0, 0].tolist()
    window = ..., slice(y, y + 40), slice(x, x + 60)
    assert crop["image"].equal(whole["image"][window])
    masks = whole["instances"].gt_masks.tensor[window]
    # pycocotools rounds negative coordinates up, so a polygon is drawn where it lies in the crop.
    for index in range(1, 24, 2):
        moved = np.reshape(record["annotations"][index]["segmentation"], (-1, 2)) - (x, y)
        masks[index] = torch.from_numpy(polygons_to_bitmask([moved.ravel()], 40, 60))
    is_visible, objects = masks.flatten(1).any(1), crop["instances"]
    assert objects.gt_classes.equal(is_visible.nonzero()[:, 0])
    assert objects.gt_masks.tensor.equal(masks[is_visible])
    boxes = whole["instances"].gt_boxes.tensor[is_visible] - torch.tensor([x, y, x, y])
    assert objects.gt_boxes.tensor.equal(boxes.clamp(min=0).minimum(torch.tensor([60, 40] * 2)))
