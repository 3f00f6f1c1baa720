# Starts from the zoo's COCO-trained Mask R-CNN, heads included, so it has that model's layers.
_BASE_: faster_rcnn_R_50_FPN.yaml
MODEL:
  WEIGHTS: detectron2://COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x/137849600/model_final_f10217.pkl
  FPN: {NORM: ""}
  ROI_BOX_HEAD: {CLS_AGNOSTIC_BBOX_REG: false}
  ROI_MASK_HEAD: {CLS_AGNOSTIC_MASK: false}
SOLVER: {BASE_LR: 0.0003}
