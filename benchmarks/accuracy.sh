#!/usr/bin/env bash
# The runs behind docs/methods.md, shrunk so that one CPU core does each in a minute or two.
#   benchmarks/accuracy.sh rates|table faster|mask DATA OUTPUT [KEY VALUE ...]
set -euo pipefail
stage=$1 model=$2 data=$3 output=$4
shift 4

slower=finetune:MODEL.TRANSFER.FINETUNE.LR_FACTOR=0.25
if [ "$stage" = rates ]; then
  rows=(--seeds 1 --methods
    {{rep_adapter,finetune,default,frozen,lora,l2sp,snf}:,"$slower,"}SOLVER.BASE_LR={0.0003,0.001,0.003,0.01})
else  # Each method at its best validation rate, and the two main baselines at their runner-up too.
  rows=(--seeds 1 2 3 --methods
    {{rep_adapter,finetune,l2sp,default,frozen}:,"$slower,"}SOLVER.BASE_LR=0.001
    {lora,snf,default,frozen}:SOLVER.BASE_LR=0.003)
fi
repadapter compare "${rows[@]}" --config-file "custom/${model}_rcnn_R_18_FPN.yaml" \
  --data "$data" --output "$output" INPUT.MIN_SIZE_TRAIN 160 INPUT.MIN_SIZE_TEST 160 \
  SOLVER.MAX_ITER 160 SOLVER.WARMUP_ITERS 16 TEST.PRECISE_BN.NUM_ITER 20 DATALOADER.NUM_WORKERS 0 "$@"
