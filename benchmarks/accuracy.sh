#!/usr/bin/env bash
# The runs behind the accuracy tables of docs/. One CPU core does each in four to ten minutes.
#   benchmarks/accuracy.sh methods|paper|sampled faster|mask DATA OUTPUT [KEY VALUE ...]
set -euo pipefail
table=$1 model=$2 data=$3 output=$4
shift 4

seeds=(1) steps=300 size=192 keys=()
case $table in
  methods) rows=(rep_adapter default snf:SOLVER.BACKBONE_LR_FACTOR=1) ;;
  paper)
    rows=({rep_adapter,finetune}:SOLVER.BASE_LR={0.0033,0.02,0.1})
    steps=400 size=160
    keys=(MODEL.RESNETS.NORM BN SOLVER.OPTIMIZER SGD SOLVER.BACKBONE_LR_FACTOR 1 MODEL.TRANSFER.FILTER_NORM 0) ;;
  sampled)
    rows=(rep_adapter rep_adapter:MODEL.TRANSFER.REP_ADAPTER.STATISTICS_PIXELS=512 default)
    seeds=(1 2 3) steps=200 size=320
    keys=(MODEL.RESNETS.NORM BN MODEL.WEIGHTS hf://timm/resnet50.a1_in1k
      MODEL.RESNETS.DEPTH 50 MODEL.RESNETS.RES2_OUT_CHANNELS 256) ;;
  *) echo "There is no table named $table." >&2; exit 2 ;;
esac
repadapter compare --seeds "${seeds[@]}" --methods "${rows[@]}" --config-file "custom/${model}_rcnn_R_18_FPN.yaml" \
  --data "$data" --output "$output" SOLVER.MAX_ITER $steps INPUT.MIN_SIZE_TRAIN $size INPUT.MIN_SIZE_TEST $size \
  SOLVER.WARMUP_ITERS 30 TEST.PRECISE_BN.NUM_ITER 20 DATALOADER.NUM_WORKERS 0 "${keys[@]}" "$@"
