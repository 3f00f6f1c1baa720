#!/usr/bin/env bash
# The runs behind the tables of docs/methods.md. One CPU core does each in about four minutes.
#   benchmarks/accuracy.sh methods|paper faster|mask DATA OUTPUT [KEY VALUE ...]
set -euo pipefail
table=$1 model=$2 data=$3 output=$4
shift 4

if [ "$table" = methods ]; then
  rows=(rep_adapter default snf:SOLVER.BACKBONE_LR_FACTOR=1)
  keys=(SOLVER.MAX_ITER 300 INPUT.MIN_SIZE_TRAIN 192 INPUT.MIN_SIZE_TEST 192)
else
  rows=({rep_adapter,finetune}:SOLVER.BASE_LR={0.0033,0.02,0.1})
  keys=(SOLVER.MAX_ITER 400 INPUT.MIN_SIZE_TRAIN 160 INPUT.MIN_SIZE_TEST 160 MODEL.RESNETS.NORM BN
    SOLVER.OPTIMIZER SGD SOLVER.BACKBONE_LR_FACTOR 1 MODEL.TRANSFER.FILTER_NORM 0)
fi
repadapter compare --seeds 1 --methods "${rows[@]}" --config-file "custom/${model}_rcnn_R_18_FPN.yaml" \
  --data "$data" --output "$output" "${keys[@]}" \
  SOLVER.WARMUP_ITERS 30 TEST.PRECISE_BN.NUM_ITER 20 DATALOADER.NUM_WORKERS 0 "$@"
