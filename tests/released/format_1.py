"""Writes a run folder as the release at 5db4f07 did, without today's writers."""

import json

import torch
import yaml
from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import build_model

from repadapter_d2 import add_repadapter_config
from repadapter_d2.modeling.merged_state_dict import keep_state_dict_unmerged

from ..support import randomise_norms

CLASSES = ["disc", "square", "star", "triangle"]
STEP = 2
#: With custom/mask_rcnn_R_18_FPN.yaml and --data, the command that began the run.
TYPED = {
    "MODEL.WEIGHTS": "",
    "MODEL.DEVICE": "cpu",
    "MODEL.FPN.OUT_CHANNELS": 16,
    "INPUT.MIN_SIZE_TEST": 64,
    "SOLVER.MAX_ITER": 4,
    "DATALOADER.NUM_WORKERS": 0,
}
#: The keys that the release added to Detectron2's.
OWN_KEYS = [
    "MODEL.WEIGHTS_KEY",
    "MODEL.TRANSFER.METHOD",
    "MODEL.TRANSFER.FILTER_NORM",
    "MODEL.TRANSFER.REP_ADAPTER.SHARE",
    "MODEL.TRANSFER.REP_ADAPTER.FUSE",
    "MODEL.TRANSFER.REP_ADAPTER.TRAIN_DELTA",
    "MODEL.TRANSFER.REP_ADAPTER.ALTERNATE",
    "MODEL.TRANSFER.REP_ADAPTER.SHARED_NORM",
    "MODEL.TRANSFER.REP_ADAPTER.RANDOM_BRANCH",
    "MODEL.TRANSFER.REP_ADAPTER.TRAIN_FROZEN_KERNEL",
    "MODEL.TRANSFER.FINETUNE.LR_FACTOR",
    "MODEL.TRANSFER.LORA.RANK",
    "MODEL.TRANSFER.LORA.ALPHA",
    "MODEL.TRANSFER.L2SP.WEIGHT",
    "MODEL.TRANSFER.SNF.LAYERS",
    "MODEL.TRANSFER.SNF.PENALTY",
    "DATASETS.DIR",
    "DATASETS.TRAIN_ANNOTATIONS",
    "DATASETS.TRAIN_IMAGES",
    "DATASETS.VAL_ANNOTATIONS",
    "DATASETS.VAL_IMAGES",
    "DATASETS.HOLDOUT",
    "DATASETS.MAX_TRAIN_IMAGES",
    "DATASETS.SPLIT_SEED",
    "DATASETS.EVAL_SPLIT",
    "DATASETS.CLASSES",
    "SOLVER.OPTIMIZER",
    "SOLVER.EPOCHS",
    "SOLVER.MIN_ITER",
    "SOLVER.KEEP_CHECKPOINTS",
]
#: The stock keys of the model that this command resolved to.
STOCK = yaml.safe_load("""
VERSION: 2
INPUT: {MIN_SIZE_TRAIN: [288], MIN_SIZE_TEST: 64, MAX_SIZE_TRAIN: 576, MAX_SIZE_TEST: 576,
        MASK_FORMAT: bitmask}
MODEL:
  DEVICE: cpu
  MASK_ON: true
  BACKBONE: {NAME: build_resnet_fpn_backbone, FREEZE_AT: 0}
  RESNETS: {DEPTH: 18, RES2_OUT_CHANNELS: 64, OUT_FEATURES: [res2, res3, res4, res5]}
  FPN: {IN_FEATURES: [res2, res3, res4, res5], NORM: FrozenBN, OUT_CHANNELS: 16}
  ANCHOR_GENERATOR: {SIZES: [[16], [32], [64], [128], [256]]}
  RPN: {IN_FEATURES: [p2, p3, p4, p5, p6], PRE_NMS_TOPK_TRAIN: 500, POST_NMS_TOPK_TRAIN: 300,
        PRE_NMS_TOPK_TEST: 500, POST_NMS_TOPK_TEST: 300}
  ROI_HEADS: {NAME: StandardROIHeads, IN_FEATURES: [p2, p3, p4, p5], NUM_CLASSES: 4,
              BATCH_SIZE_PER_IMAGE: 128}
  ROI_BOX_HEAD: {NAME: FastRCNNConvFCHead, NUM_FC: 2, POOLER_RESOLUTION: 7, FC_DIM: 256}
  ROI_MASK_HEAD: {NUM_CONV: 2, CONV_DIM: 64}
""")
TRAINING = yaml.safe_load("""
MODEL:
  BACKBONE: {NAME: build_repadapter_resnet_fpn_backbone}
  RESNETS: {NORM: FrozenBN}
  FPN: {NORM: BN}
  TRANSFER: {FILTER_NORM: 10.0}
SOLVER: {OPTIMIZER: AdamW, IMS_PER_BATCH: 2, LR_SCHEDULER_NAME: WarmupCosineLR, WARMUP_ITERS: 3,
         MAX_ITER: 4, CHECKPOINT_PERIOD: 500, AMP: {ENABLED: true}, BASE_LR: 0.001, EPOCHS: 10.0,
         MIN_ITER: 1000}
TEST: {EVAL_PERIOD: 500, PRECISE_BN: {ENABLED: true, NUM_ITER: 12}}
DATALOADER: {NUM_WORKERS: 0}
DATASETS: {TRAIN: [own_0_train], TEST: [own_0_val], CLASSES: [disc, square, star, triangle]}
""")


def write_run(folder, data):
    """A run that was killed after step 2 of 4. Returns its model."""
    cfg = get_cfg()
    add_repadapter_config(cfg)
    for settings in (STOCK, TRAINING):
        cfg.merge_from_other_cfg(CfgNode(settings))
    cfg.DATASETS.DIR, cfg.OUTPUT_DIR = str(data), str(folder)
    cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = False
    model = randomise_norms(build_model(cfg)).eval()
    keep_state_dict_unmerged(model)
    cfg.MODEL.TRANSFER.REP_ADAPTER.FUSE = True
    config = released_keys(yaml.safe_load(cfg.dump()), get_cfg())
    blocks = {name: m for name, m in model.named_modules() if hasattr(m, "tuned")}
    ours = {"format": 1, "config": config, "calibrated": True, "devices": 1, "seconds": 5.0}
    ours |= {"image": torch.randint(255, (3, 64, 64), dtype=torch.uint8), "score": None}
    ours["pretrained_scales"] = {name: torch.ones(b.out_channels) for name, b in blocks.items()}
    content = {"optimizer": optimizer_state(model), "scheduler": {}, "scaler": {}}
    content |= {"model": model.state_dict(), "iteration": STEP - 1, "repadapter_run": ours}

    (folder / "merged").mkdir(parents=True)
    torch.save(content, folder / "model_0000001.pth")
    (folder / "last_checkpoint").write_text("model_0000001.pth")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    (folder / "metrics.json").write_text('{"iteration": 1, "total_loss": 2.5}\n')
    write_merged(folder / "merged", model, blocks)
    return model


def released_keys(config, stock, prefix=""):
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            if inner := released_keys(value, stock.get(key, {}), f"{prefix}{key}."):
                kept[key] = inner
        elif key in stock or prefix + key in OWN_KEYS:
            kept[key] = value
    return kept


def optimizer_state(model):
    """Groups by (in the ResNet, kind), in which order the moments are numbered."""
    groups = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            kind = "norm" if ".norm." in name else name.rpartition(".")[2]
            groups.setdefault((".bottom_up." in name, kind), []).append(parameter)
            parameter.grad = 1e-3 * torch.randn_like(parameter)
    optimizer = torch.optim.AdamW([{"params": groups[key]} for key in sorted(groups)], lr=1e-4)
    for _ in range(STEP):
        optimizer.step()
    return optimizer.state_dict()


@torch.no_grad()
def write_merged(folder, model, blocks):
    state = {k: v for k, v in model.state_dict().items() if ".tuned." not in k}
    state = {key: value for key, value in state.items() if "num_batches" not in key}
    for name, block in blocks.items():
        state |= {f"{name}.{key}": value.float() for key, value in block.merged_state().items()}
    preprocessing = {"format": "BGR", "mean": [103.53, 116.28, 123.675], "std": [1.0] * 3}
    record = {"format": 1, "classes": CLASSES}
    record["preprocessing"] = preprocessing | {"stride_in_1x1": True}
    torch.save({"model": state, "repadapter": record}, folder / "model.pth")
    (folder / "config.yaml").write_text(yaml.safe_dump(STOCK))
    (folder / "classes.json").write_text(json.dumps(CLASSES))
