# faster_rcnn_R_50_FPN_cpu.yaml with narrower heads on every level, for objects that need p2.
_BASE_: faster_rcnn_R_18_FPN_cpu.yaml
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50
  BACKBONE: {FREEZE_AT: 3}
  RESNETS: {DEPTH: 50, RES2_OUT_CHANNELS: 256}
SOLVER: {IMS_PER_BATCH: 4, WARMUP_ITERS: 20, FEATURE_CACHE_MB: 4096}
TEST:
  PRECISE_BN: {NUM_ITER: 8}
