# A ResNet-18 for a CPU, with heads on every level. A run with no config uses it for tiles and
# keypoints. docs/methods.md has the evidence.
_BASE_: faster_rcnn_R_18_FPN.yaml
MODEL:
  BACKBONE: {FREEZE_AT: 2}
  RPN: {ANCHORS_PER_OBJECT: 8}
  ROI_BOX_HEAD: {NUM_CONV: 2, CONV_DIM: 64, NORM: GN, NUM_FC: 1}
DATALOADER: {NUM_WORKERS: 0}  # They would take their time from the step's own threads.
