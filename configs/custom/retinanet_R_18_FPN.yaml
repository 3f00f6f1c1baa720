_BASE_: faster_rcnn_R_18_FPN.yaml
MODEL:
  META_ARCHITECTURE: RetinaNet
  BACKBONE: {NAME: build_repadapter_retinanet_resnet_fpn_backbone}
  RESNETS: {OUT_FEATURES: [res3, res4, res5]}
  FPN: {IN_FEATURES: [res3, res4, res5]}
  ANCHOR_GENERATOR:
    SIZES: [[20, 25, 32], [40, 50, 64], [80, 101, 128], [160, 202, 256], [320, 403, 512]]
  RETINANET: {NUM_CONVS: 2, SMOOTH_L1_LOSS_BETA: 0.0}
