"""Predictions made from the ground truth, and their way through the real evaluator."""

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.structures import Boxes, BoxMode, Instances, polygons_to_bitmask
from pycocotools import mask as mask_util

from repadapter_d2.config.defaults import default_config
from repadapter_d2.evaluation.evaluate import build_evaluator

from ..support import prepare_data


def prepared(folder="", masks=False, training=True, **keys):
    cfg = default_config()
    cfg.MODEL.MASK_ON = masks
    cfg.DATASETS.update(DIR=str(folder), **keys)
    prepare_data(cfg, training=training)
    return cfg


def bitmask(annotation, record):
    mask = annotation["segmentation"]
    if isinstance(mask, list):
        return polygons_to_bitmask(mask, record["height"], record["width"])
    return mask_util.decode(mask).astype(bool)


def perfect(record):
    objects = [x for x in record["annotations"] if not x["iscrowd"]]
    instances = Instances((record["height"], record["width"]))
    instances.pred_boxes = Boxes(
        [BoxMode.convert(x["bbox"], x["bbox_mode"], BoxMode.XYXY_ABS) for x in objects]
    )
    instances.pred_classes = torch.tensor([x["category_id"] for x in objects], dtype=torch.long)
    instances.scores = torch.linspace(0.9, 0.5, len(objects))
    if objects and "segmentation" in objects[0]:
        instances.pred_masks = torch.from_numpy(np.stack([bitmask(x, record) for x in objects]))
    return instances


def damaged(record):
    """Every object and crowd twice, shifted at random, with random scores and some left out."""
    rng = np.random.default_rng(list(str(record["image_id"]).encode()))
    objects = [{**x, "iscrowd": 0} for x in record["annotations"] * 2 if rng.random() < 0.8]
    instances = perfect({**record, "annotations": objects})
    instances.scores = torch.tensor(rng.random(len(objects)), dtype=torch.float32)
    for i, (dx, dy) in enumerate(rng.normal(0, 2, (len(objects), 2))):
        instances.pred_boxes.tensor[i] += torch.tensor([dx, dy, dx, dy])
        if instances.has("pred_masks"):
            instances.pred_masks[i] = instances.pred_masks[i].roll((round(dy), round(dx)), (0, 1))
    return instances


def score(cfg, predict=perfect):
    evaluator = build_evaluator(cfg, cfg.DATASETS.TEST[0])
    evaluator.reset()
    for record in DatasetCatalog.get(cfg.DATASETS.TEST[0]):
        evaluator.process([record], [{"instances": predict(record)}])
    return evaluator.evaluate()
