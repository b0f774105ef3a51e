#!/usr/bin/env bash
# wav2vec 2.0 base pretraining. On 8 devices, an update has the 64 batches of the published run.
#
#   recipes/wav2vec2.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare audio`
#   recipes/wav2vec2.sh --demo                       a small model on made-up speech; needs no TPU
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task audio_pretraining --arch wav2vec2 --quantize-targets --feature-grad-mult 0.1
  --criterion wav2vec --infonce --loss-weights '[0.1, 10]'
  --log-keys '["prob_perplexity", "code_perplexity", "temp"]' --skip-invalid-size-inputs-valid-test
  --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --weight-decay 0.01
  --lr-scheduler polynomial_decay --required-batch-size-multiple 1
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --final-dim 256 --encoder-layerdrop 0.05 \
    --dropout-input 0.1 --dropout-features 0.1 --max-sample-size 250000 --min-sample-size 32000 \
    --max-tokens 1400000 --update-freq 8 --num-workers 12 \
    --lr 5e-4 --warmup-updates 32000 --total-num-update 400000 --max-update 400000 \
    --save-interval-updates 25000 --keep-interval-updates 1 --no-epoch-checkpoints "${@:2}"
fi

begin_demo wav2vec2
prepare_demo_speech
train "$work/data" "${recipe[@]}" "${tiny_encoder[@]}" \
  --conv-feature-layers '[(64, 160, 80), (64, 4, 4)]' --conv-pos 16 --conv-pos-groups 4 \
  --final-dim 32 --latent-vars 16 --num-negatives 10 --mask-length 2 --mask-prob 0.4 \
  --dropout 0 --attention-dropout 0 --max-tokens 200000 --num-batch-buckets 2 \
  --lr 2e-3 --warmup-updates 50 --total-num-update 600 --max-update 500 \
  --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
