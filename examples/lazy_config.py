"""A LazyConfig of a small RetinaNet with Rep-Adapter, and a trainer for it.

python examples/lazy_config.py LABELS.json IMAGES [KEY=VALUE ...]
"""

import torch
from detectron2.config import LazyCall as L
from detectron2.layers import ShapeSpec
from detectron2.modeling import FPN, ResNet, RetinaNet
from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.backbone import BasicStem
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.retinanet import RetinaNetHead

from repadapter_d2 import adapt_resnet

stages = ["res3", "res4", "res5"]
model = L(RetinaNet)(
    backbone=L(FPN)(
        bottom_up=L(ResNet)(
            stem=L(BasicStem)(norm="BN"),
            stages=L(ResNet.make_default_stages)(depth=18, norm="BN"),
            out_features=stages,
        ),
        in_features=stages,
        out_channels=64,
    ),
    head=L(RetinaNetHead)(
        input_shape=[L(ShapeSpec)(channels=64)] * 3,
        num_classes="${..num_classes}",
        num_anchors=3,
        conv_dims=[64, 64],
    ),
    head_in_features=["p3", "p4", "p5"],
    anchor_generator=L(DefaultAnchorGenerator)(
        sizes=[[32], [64], [128]], aspect_ratios=[0.5, 1, 2], strides=[8, 16, 32], offset=0.0
    ),
    box2box_transform=L(Box2BoxTransform)(weights=[1, 1, 1, 1]),
    anchor_matcher=L(Matcher)(
        thresholds=[0.4, 0.5], labels=[0, -1, 1], allow_low_quality_matches=True
    ),
    num_classes=80,
    pixel_mean=[123.675, 116.28, 103.53],
    pixel_std=[58.395, 57.12, 57.375],
    input_format="RGB",
)
# The one line that Rep-Adapter needs. Without it, this config loads merged/model.pth.
model.backbone.bottom_up = L(adapt_resnet)(resnet=model.backbone.bottom_up)

train = {"output_dir": "output/lazy", "init_checkpoint": "", "max_iter": 100, "short_side": 256}

if __name__ == "__main__":
    import sys
    from pathlib import Path

    from detectron2 import data, engine
    from detectron2.checkpoint import DetectionCheckpointer
    from detectron2.config import LazyConfig, instantiate
    from detectron2.utils.logger import setup_logger

    from repadapter_d2 import MergeHook

    setup_logger()
    data.datasets.register_coco_instances("mine", {}, *sys.argv[1:3])
    records = data.get_detection_dataset_dicts("mine")
    cfg = LazyConfig.apply_overrides(LazyConfig.load(__file__), sys.argv[3:])
    cfg.model.num_classes = len(data.MetadataCatalog.get("mine").thing_classes)
    detector = instantiate(cfg.model).to("cuda" if torch.cuda.is_available() else "cpu")
    resize = data.transforms.ResizeShortestEdge(cfg.train.short_side)
    mapper = data.DatasetMapper(True, augmentations=[resize], image_format="RGB")
    loader = data.build_detection_train_loader(records, mapper=mapper, total_batch_size=2)
    trainer = engine.SimpleTrainer(detector, loader, torch.optim.AdamW(detector.parameters(), 1e-4))
    checkpointer = DetectionCheckpointer(detector, cfg.train.output_dir)
    checkpointer.load(cfg.train.init_checkpoint)
    Path(cfg.train.output_dir).mkdir(parents=True, exist_ok=True)
    saving = engine.PeriodicCheckpointer(checkpointer, period=1000)
    trainer.register_hooks([saving, MergeHook(dataset="mine", batches=10)])
    trainer.train(0, cfg.train.max_iter)
