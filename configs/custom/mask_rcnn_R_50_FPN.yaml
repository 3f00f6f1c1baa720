_BASE_: faster_rcnn_R_50_FPN.yaml
MODEL:
  MASK_ON: true
