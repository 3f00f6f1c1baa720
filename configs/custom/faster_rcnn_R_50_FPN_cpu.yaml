# Light heads on a COCO-trained ResNet-50. A CPU run with no config starts from these weights, and
# from these heads unless the objects are small. It freezes the ResNet at first. To do so with this
# file, set SOLVER.FROZEN_ITERS or MODEL.TRANSFER.METHOD frozen. docs/trials.md has the evidence.
_BASE_: faster_rcnn_R_18_FPN_cpu.yaml
MODEL:
  WEIGHTS: hf://facebook/detr-resnet-50
  BACKBONE: {FREEZE_AT: 3}
  RESNETS: {DEPTH: 50, RES2_OUT_CHANNELS: 256, OUT_FEATURES: [res3, res4, res5]}
  FPN: {IN_FEATURES: [res3, res4, res5], OUT_CHANNELS: 96}
  ANCHOR_GENERATOR:
    SIZES: [[24], [56], [128]]
  RPN: {IN_FEATURES: [p3, p4, p5], POST_NMS_TOPK_TEST: 100}
  ROI_HEADS: {IN_FEATURES: [p3, p4], BATCH_SIZE_PER_IMAGE: 64}
  ROI_BOX_HEAD: {NUM_CONV: 0, NUM_FC: 2, POOLER_RESOLUTION: 5, POOLER_SAMPLING_RATIO: 2}
SOLVER: {IMS_PER_BATCH: 4, WARMUP_ITERS: 20, FEATURE_CACHE_MB: 4096}
TEST:
  PRECISE_BN: {NUM_ITER: 8}
