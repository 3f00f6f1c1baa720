_BASE_: faster_rcnn_R_18_FPN.yaml
MODEL:
  ROI_HEADS: {NAME: CascadeROIHeads}
