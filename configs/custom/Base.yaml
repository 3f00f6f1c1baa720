# The recipe for one device and a few hundred images. docs/methods.md has the evidence.
_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  RESNETS: {NORM: FrozenBN}  # Statistics from two small images cost accuracy.
  TRANSFER: {FILTER_NORM: 10.0}  # So that one learning rate suits every source of weights.
  ROI_BOX_HEAD: {IOU_TARGET: true, GIOU_WEIGHT: 2.0, CLS_AGNOSTIC_BBOX_REG: true}
  ROI_MASK_HEAD: {CLS_AGNOSTIC_MASK: true}
SOLVER:
  OPTIMIZER: Muon
  IMS_PER_BATCH: 2
  LR_SCHEDULER_NAME: WarmupCosineLR
  WARMUP_ITERS: 50
  MAX_ITER: 0  # From EPOCHS and MIN_ITER
  CHECKPOINT_PERIOD: 500
  AMP: {ENABLED: true}
TEST:
  EVAL_PERIOD: 500
  PRECISE_BN: {NUM_ITER: 50}
DATALOADER: {NUM_WORKERS: 2, FILTER_EMPTY_ANNOTATIONS: false}
OUTPUT_DIR: output/custom
