#!/usr/bin/env bash
# Transformer big, as for WMT English-German.
#
#   recipes/transformer.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare translation`
#   recipes/transformer.sh --demo                       a small model on made-up text; needs no TPU
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1 --share-all-embeddings
  --optimizer adam --adam-betas '(0.9, 0.98)' --lr-scheduler inverse_sqrt --warmup-init-lr 1e-7
  --pack
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --arch transformer_vaswani_wmt_en_de_big \
    --dropout 0.3 --attention-dropout 0.1 --lr 5e-4 --warmup-updates 4000 --stop-min-lr 1e-9 \
    --max-tokens 8192 --max-source-positions 256 --max-target-positions 256 \
    --skip-invalid-size-inputs-valid-test --max-update 100000 "${@:2}"
fi

begin_demo transformer
"$python" "$recipes/demo_text.py" "$work/text"
fairseq-tpu prepare translation -s en -t es --vocab-size 400 --out "$work/data" \
  --train "$work/text/train" --valid "$work/text/valid" --test "$work/text/test"
train "$work/data" "${recipe[@]}" --arch transformer "${tiny_encoder[@]}" "${tiny_decoder[@]}" \
  --encoder-normalize-before --decoder-normalize-before --dropout 0 --lr 5e-3 --warmup-updates 100 \
  --max-tokens 1024 --max-epoch 12 --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
fairseq-generate "$work/data" --user-dir fairseq_tpu --tpu --batch-size 8 \
  --path "$work/model/checkpoint_best.pt" \
  --post-process sentencepiece --no-progress-bar 2>"$work/generate.log" | show_translations
