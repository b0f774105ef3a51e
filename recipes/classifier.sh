#!/usr/bin/env bash
# Fine-tune the model of recipes/roberta.sh to classify or score texts, with GLUE's settings.
#
#   recipes/classifier.sh DATA --finetune-from-model MODEL.pt [more fairseq flags]
#   recipes/classifier.sh --demo      a small model on made-up text, from scratch; needs no TPU
#
# DATA is from `fairseq-tpu prepare classification --vocab-from PRETRAINING_DATA`.
source "$(dirname "$0")/common.sh"
check_usage "$@"

classify() {
  local labels=$1/label head values
  if [[ -e $labels/dict.txt ]]; then
    head=(--num-classes "$(grep -c . "$labels/dict.txt")"
      --best-checkpoint-metric accuracy --maximize-best-checkpoint-metric)
  elif [[ -e $labels/train.label ]]; then
    read -r -a values <"$labels/train.label"
    head=(--regression-target --num-classes "${#values[@]}")
  else
    echo "error: $1 has no labels; make it with \`fairseq-tpu prepare classification\`" >&2
    exit 2
  fi
  train "$1" --task sentence_prediction --criterion sentence_prediction --arch roberta_base \
    --init-token 0 --separator-token 2 --shorten-method truncate "${head[@]}" \
    --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --weight-decay 0.1 \
    --lr-scheduler polynomial_decay --required-batch-size-multiple 1 "${@:2}"
}

if [[ $1 != --demo ]]; then
  if [[ " $*" != *" --finetune-from-model"* && " $*" != *" --restore-file"* ]]; then
    echo "error: name the pretrained model with --finetune-from-model MODEL.pt" >&2
    exit 2
  fi
  classify "$1" --bf16 --max-positions 512 --batch-size 4 --dropout 0.1 --attention-dropout 0.1 \
    --lr 1e-5 --warmup-updates 1200 --total-num-update 20000 --max-update 20000 --max-epoch 10 \
    "${@:2}"
fi

begin_demo classifier
"$python" "$recipes/demo_text.py" "$work/text"
fairseq-tpu prepare classification --vocab-size 400 --out "$work/data" \
  --train "$work/text/train.csv" --valid "$work/text/valid.csv"
classify "$work/data" "${tiny_encoder[@]}" --max-positions 64 --batch-size 32 --dropout 0 \
  --attention-dropout 0 --num-batch-buckets 1 --lr 2e-3 --warmup-updates 50 --total-num-update 500 \
  --max-update 400 --validate-interval-updates 25 --save-dir "$work/model" "${demo_logging[@]}" \
  "${@:2}" | show_progress &
await_job
