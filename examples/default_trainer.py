"""Rep-Adapter under Detectron2's own DefaultTrainer, with any config that has a ResNet.

python examples/default_trainer.py CONFIG.yaml LABELS.json IMAGES [KEY VALUE ...]
"""

import sys

from detectron2.config import get_cfg
from detectron2.data.datasets import register_coco_instances
from detectron2.engine import DefaultTrainer, default_setup

from repadapter_d2 import MergeHook, add_repadapter_config, with_pretrained

config, labels, images, *overrides = sys.argv[1:]
register_coco_instances("mine", {}, labels, images)

cfg = get_cfg()
add_repadapter_config(cfg)
cfg.merge_from_file(config)
cfg.merge_from_list(["DATASETS.TRAIN", ("mine",), "DATASETS.TEST", (), *overrides])
cfg = with_pretrained(cfg)
default_setup(cfg, None)

trainer = DefaultTrainer(cfg)
trainer.register_hooks([MergeHook()])
trainer.resume_or_load(resume=False)
trainer.train()
