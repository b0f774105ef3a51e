#!/usr/bin/env bash
# mBART pretraining, at the size of mbart_base.
#
#   recipes/mbart.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare multilingual`
#   recipes/mbart.sh --demo                       a small model on made-up text; needs no TPU
#
# The languages are DATA's folders in alphabetical order, unless you give --langs.
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task multilingual_denoising --add-lang-token --multilang-sampling-alpha 0.7
  --arch mbart_base --encoder-normalize-before --decoder-normalize-before --criterion cross_entropy
  --mask 0.35 --mask-length span-poisson --replace-length 1 --permute-sentences 1 --rotate 0
  --sample-break-mode complete --skip-invalid-size-inputs-valid-test --no-bos
  --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --lr-scheduler polynomial_decay
  --pack
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --tokens-per-sample 512 --max-tokens 8192 \
    --dropout 0.1 --attention-dropout 0.1 --weight-decay 0.01 --clip-norm 1 \
    --lr 3e-4 --warmup-updates 10000 --total-num-update 500000 --max-update 500000 \
    --save-interval-updates 5000 --keep-interval-updates 3 "${@:2}"
fi

begin_demo mbart
"$python" "$recipes/demo_text.py" "$work/text"
fairseq-tpu prepare multilingual --langs en,es --vocab-size 400 --out "$work/data" \
  --train "$work/text/train" --valid "$work/text/valid"
train "$work/data" "${recipe[@]}" "${tiny_encoder[@]}" "${tiny_decoder[@]}" \
  --tokens-per-sample 32 --max-tokens 1024 --dropout 0 --lr 3e-3 --warmup-updates 100 \
  --total-num-update 1000 --max-update 800 --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" |
  show_progress &
await_job
