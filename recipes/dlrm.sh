#!/usr/bin/env bash
# DLRM, as for Criteo's Kaggle data. On 8 devices, an update has the published 128 rows.
#
#   recipes/dlrm.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare criteo`
#   recipes/dlrm.sh --demo                       a small model on made-up clicks; needs no TPU
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task dlrm --arch dlrm --criterion dlrm --loss-function bce --optimizer sgd --lr-scheduler dlrm
  --data-generation dataset --best-checkpoint-metric auc --maximize-best-checkpoint-metric
)

if [[ $1 != --demo ]]; then
  train "--data-dir=$1" "${recipe[@]}" --arch-sparse-feature-size 16 \
    --arch-mlp-bot 13-512-256-64-16 --arch-mlp-top 512-256-1 --lr 0.1 --batch-size 16 \
    --batch-size-valid 2048 --max-epoch 1 --log-interval 1000 --rawloss-interval 1000 "${@:2}"
fi

begin_demo dlrm
"$python" "$recipes/demo_clicks.py" "$work/clicks.txt"
fairseq-tpu prepare criteo "$work/clicks.txt" --out "$work/data"
train "--data-dir=$work/data" "${recipe[@]}" --arch-sparse-feature-size 8 --arch-mlp-bot 13-32-8 \
  --arch-mlp-top 64-1 --lr 0.5 --lr-num-warmup-steps 50 --lr-decay-start-step 1000 \
  --lr-num-decay-steps 1100 --batch-size 128 --max-epoch 3 --save-dir "$work/model" \
  "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
