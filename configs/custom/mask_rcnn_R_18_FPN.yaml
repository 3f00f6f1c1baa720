_BASE_: faster_rcnn_R_18_FPN.yaml
MODEL:
  MASK_ON: true
  ROI_HEADS: {POSITIVE_FRACTION: 0.25}  # Each positive costs the mask head's time.
