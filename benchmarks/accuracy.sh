#!/usr/bin/env bash
# The runs behind the tables of docs/methods.md. One CPU core does each in about three minutes.
#   [SEEDS="1 2 3"] benchmarks/accuracy.sh methods|paper|IMAGES faster|mask DATA OUTPUT [KEY VALUE ...]
set -euo pipefail
table=$1 model=$2 data=$3 output=$4
shift 4
read -ra seeds <<< "${SEEDS:-1 2 3}"

keys=(SOLVER.MAX_ITER 300 INPUT.MIN_SIZE_TRAIN 192 INPUT.MIN_SIZE_TEST 192)
case $table in
  methods)
    rows=(rep_adapter default finetune frozen lora l2sp snf:SOLVER.BACKBONE_LR_FACTOR=1
      {rep_adapter,finetune}:SOLVER.BACKBONE_LR_FACTOR=3.3) ;;
  [0-9]*)
    rows=(rep_adapter default finetune --images "$table") ;;
  paper)
    rows=({rep_adapter,finetune}:SOLVER.BASE_LR={0.02,0.1,0.3,0.6})
    keys=(SOLVER.MAX_ITER 400 INPUT.MIN_SIZE_TRAIN 160 INPUT.MIN_SIZE_TEST 160 MODEL.RESNETS.NORM BN
      SOLVER.OPTIMIZER SGD SOLVER.BACKBONE_LR_FACTOR 1 MODEL.TRANSFER.FILTER_NORM 0) ;;
  *) echo "There is no table $table." >&2; exit 2 ;;
esac
repadapter compare --seeds "${seeds[@]}" --methods "${rows[@]}" \
  --config-file "custom/${model}_rcnn_R_18_FPN.yaml" --data "$data" --output "$output" "${keys[@]}" \
  SOLVER.WARMUP_ITERS 30 TEST.PRECISE_BN.NUM_ITER 20 DATALOADER.NUM_WORKERS 0 "$@"
