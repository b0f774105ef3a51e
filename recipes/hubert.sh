#!/usr/bin/env bash
# HuBERT base pretraining. On 8 devices, an update has the 32 batches of the published run.
#
#   recipes/hubert.sh DATA [more fairseq flags]
#   recipes/hubert.sh --demo      a small model on made-up speech; needs no TPU
#
# DATA is from `fairseq-tpu prepare units`. Units from MFCCs come at 100 a second; for those from a
# model's layer, add --label-rate 50.
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task hubert_pretraining --labels '["km"]' --arch hubert --untie-final-proj
  --feature-grad-mult 0.1 --criterion hubert --loss-weights '[10]' --clip-norm 10
  --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --weight-decay 0.01
  --lr-scheduler polynomial_decay --required-batch-size-multiple 1
  --skip-invalid-size-inputs-valid-test
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --label-rate 100 --final-dim 256 --mask-prob 0.8 \
    --encoder-layerdrop 0.05 --dropout-input 0.1 --max-sample-size 250000 --min-sample-size 32000 \
    --max-tokens 1400000 --update-freq 4 --num-workers 12 \
    --lr 5e-4 --warmup-updates 32000 --total-num-update 400000 --max-update 400000 \
    --save-interval-updates 25000 --keep-interval-updates 1 --no-epoch-checkpoints "${@:2}"
fi

begin_demo hubert
prepare_demo_speech
fairseq-tpu prepare units "$work/data" --clusters 12 --out "$work/units"
cp "$work"/units/*km* "$work/data" # Beside the letters, so that one folder serves fine-tuning too.
train "$work/data" "${recipe[@]}" "${tiny_encoder[@]}" --label-rate 100 \
  --conv-feature-layers '[(64, 160, 80), (64, 4, 4)]' --conv-pos 16 --conv-pos-groups 4 \
  --final-dim 32 --mask-length 2 --mask-prob 0.4 --dropout 0 --attention-dropout 0 \
  --max-tokens 200000 --num-batch-buckets 2 --validate-interval 2 \
  --lr 3e-3 --warmup-updates 30 --total-num-update 400 --max-update 300 \
  --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
echo "share of masked frames whose unit it names, in the first and the last validation:"
sed -n 's/.*| valid |.*| correct_m_0 \([0-9.e-]*\).*/\1/p' "$work/train.log" | sed -n '1p;$p'
