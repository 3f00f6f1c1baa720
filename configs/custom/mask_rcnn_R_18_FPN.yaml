_BASE_: faster_rcnn_R_18_FPN.yaml
MODEL:
  MASK_ON: true
