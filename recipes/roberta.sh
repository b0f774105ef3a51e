#!/usr/bin/env bash
# RoBERTa base pretraining. On 8 devices, an update has 2,048 rows of 512 tokens.
#
#   recipes/roberta.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare monolingual`
#   recipes/roberta.sh --demo                       a small model on made-up text; needs no TPU
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task masked_lm --criterion masked_lm --arch roberta_base --skip-invalid-size-inputs-valid-test
  --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --weight-decay 0.01
  --lr-scheduler polynomial_decay --pack
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --sample-break-mode complete --tokens-per-sample 512 \
    --max-tokens 8192 --update-freq 16 --dropout 0.1 --attention-dropout 0.1 \
    --lr 5e-4 --warmup-updates 10000 --total-num-update 125000 --max-update 125000 "${@:2}"
fi

begin_demo roberta
"$python" "$recipes/demo_text.py" "$work/text"
fairseq-tpu prepare monolingual --vocab-size 400 --out "$work/data" \
  --train "$work/text/train.es" --valid "$work/text/valid.es"
train "$work/data" "${recipe[@]}" "${tiny_encoder[@]}" --sample-break-mode eos \
  --tokens-per-sample 64 --max-tokens 2048 --dropout 0 --attention-dropout 0 --lr 3e-3 \
  --warmup-updates 100 --total-num-update 1000 --max-update 800 --save-dir "$work/model" \
  "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
