#!/usr/bin/env bash
# The runs behind the results in docs/methods.md. One CPU core does each in about three minutes.
#   [SEEDS="1 2 3"] benchmarks/accuracy.sh all|IMAGES faster|mask DATA OUTPUT [KEY VALUE ...]
set -euo pipefail
images=$1 model=$2 data=$3 output=$4
shift 4
read -ra seeds <<< "${SEEDS:-1 2 3}"

if [[ $images == all ]]; then
  rows=(rep_adapter default finetune frozen lora l2sp snf:SOLVER.BACKBONE_LR_FACTOR=1)
else
  rows=(rep_adapter default finetune --images "$images")
fi
repadapter compare --seeds "${seeds[@]}" --methods "${rows[@]}" \
  --config-file "custom/${model}_rcnn_R_18_FPN.yaml" --data "$data" --output "$output" \
  SOLVER.MAX_ITER 300 INPUT.MIN_SIZE_TRAIN 192 INPUT.MIN_SIZE_TEST 192 \
  SOLVER.WARMUP_ITERS 30 TEST.PRECISE_BN.NUM_ITER 20 DATALOADER.NUM_WORKERS 0 "$@"
