_BASE_: faster_rcnn_R_50_FPN_coco.yaml
MODEL:
  MASK_ON: true
