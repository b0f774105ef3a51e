#!/usr/bin/env bash
# One Transformer for several language pairs, sampled by temperature.
#
#   recipes/multilingual.sh DATA [more fairseq flags]    DATA is from `fairseq-tpu prepare pairs`
#   recipes/multilingual.sh --demo                       a small model on made-up text; needs no TPU
source "$(dirname "$0")/common.sh"
check_usage "$@"

# fairseq-generate needs these too.
task_of() {
  task=(--task translation_multi_simple_epoch --encoder-langtok tgt --decoder-langtok
    --lang-pairs "${1%%:*}/pairs.txt" --lang-dict "${1%%:*}/langs.txt")
}
recipe=(
  --sampling-method temperature --sampling-temperature 1.5
  --arch transformer --encoder-normalize-before --decoder-normalize-before --share-all-embeddings
  --criterion label_smoothed_cross_entropy --label-smoothing 0.1
  --optimizer adam --adam-betas '(0.9, 0.98)' --lr-scheduler inverse_sqrt --warmup-init-lr 1e-7
  --pack
)

if [[ $1 != --demo ]]; then
  task_of "$1"
  train "$1" "${task[@]}" "${recipe[@]}" --bf16 --dropout 0.1 --lr 7e-4 --warmup-updates 4000 \
    --max-tokens 8192 --max-source-positions 256 --max-target-positions 256 \
    --skip-invalid-size-inputs-valid-test --max-update 100000 "${@:2}"
fi

begin_demo multilingual
"$python" "$recipes/demo_text.py" "$work/text"
fairseq-tpu prepare pairs --lang-pairs en-es,en-fr --vocab-size 500 --out "$work/data" \
  --train "$work/text/train" --valid "$work/text/valid" --test "$work/text/test"
task_of "$work/data"
train "$work/data" "${task[@]}" "${recipe[@]}" "${tiny_encoder[@]}" "${tiny_decoder[@]}" \
  --dropout 0 --lr 5e-3 --warmup-updates 100 --max-tokens 1024 --max-epoch 6 \
  --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
for language in es fr; do
  fairseq-generate "$work/data" --user-dir fairseq_tpu --tpu "${task[@]}" -s en -t "$language" --batch-size 8 \
    --path "$work/model/checkpoint_best.pt" --post-process sentencepiece --no-progress-bar \
    2>>"$work/generate.log" | show_translations
done
