# Detectron2's usual image size and heads, for a GPU.
_BASE_: Base.yaml
MODEL:
  WEIGHTS: hf://timm/resnet50.a1_in1k
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
SOLVER:
  BASE_LR: 0.00075  # A quarter of ResNet-18's, for heads four times as wide.
  BACKBONE_LR_FACTOR: 0.33
  EPOCHS: 24.0
  MIN_ITER: 2000
