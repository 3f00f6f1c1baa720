_BASE_: ../Base-RCNN-FPN.yaml
MODEL:
  MASK_ON: true
  ROI_HEADS: {NUM_CLASSES: 8}
DATASETS:
  TRAIN: [cityscapes_fine_instance_seg_train]
  TEST: [cityscapes_fine_instance_seg_val]
INPUT:
  MIN_SIZE_TRAIN: [800, 832, 864, 896, 928, 960, 992, 1024]
  MAX_SIZE_TRAIN: 2048
  MIN_SIZE_TEST: 1024
  MAX_SIZE_TEST: 2048
SOLVER:
  REFERENCE_WORLD_SIZE: 4  # 8 images a step, at 2 a device
  IMS_PER_BATCH: 8
  BASE_LR: 0.01
  STEPS: [18000]
  MAX_ITER: 24000
  CHECKPOINT_PERIOD: 2000
TEST: {EVAL_PERIOD: 8000}
OUTPUT_DIR: output/cityscapes
