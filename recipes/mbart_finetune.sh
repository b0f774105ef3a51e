#!/usr/bin/env bash
# Fine-tune mBART, mBART-50, M2M-100 or NLLB for translation.
#
#   recipes/mbart_finetune.sh DATA --finetune-from-model FOLDER/model.pt [more fairseq flags]
#   recipes/mbart_finetune.sh DATA --finetune-from-model MODEL.pt --langs LANGS [more fairseq flags]
#   recipes/mbart_finetune.sh --demo      pretrains and fine-tunes a small model; needs no TPU
#
# FOLDER is from `fairseq-tpu import`, or from `fairseq-tpu vocab` on such a model, and gives the
# architecture, the task and the languages. MODEL.pt is from recipes/mbart.sh, and LANGS are its
# languages, in its order. DATA is from `fairseq-tpu prepare translation` or `prepare pairs`, with
# the model's vocabulary as --vocab-from.
source "$(dirname "$0")/common.sh"
check_usage "$@"

model=(
  --task translation_from_pretrained_bart
  --arch mbart_base --encoder-normalize-before --decoder-normalize-before
)
recipe=(
  --criterion label_smoothed_cross_entropy --label-smoothing 0.2
  --optimizer adam --adam-eps 1e-6 --adam-betas '(0.9, 0.98)' --lr-scheduler polynomial_decay
  --pack
)

if [[ $1 != --demo ]]; then
  if [[ " $*" != *" --finetune-from-model"* && " $*" != *" --restore-file"* ]]; then
    echo "error: name the pretrained model with --finetune-from-model MODEL.pt" >&2
    exit 2
  fi
  imported=$("$python" "$recipes/imported_flags.py" "$@")
  if [[ $imported ]]; then
    IFS=$'\n' read -r -d '' -a model <<<"$imported" || true
  fi
  train "$1" "${model[@]}" "${recipe[@]}" --bf16 --max-tokens 2048 --dropout 0.3 --attention-dropout 0.1 \
    --lr 3e-5 --warmup-updates 2500 --total-num-update 40000 --max-update 40000 "${@:2}"
fi

pretrained=$demos/mbart
if [[ ! -e $pretrained/model/checkpoint_last.pt ]]; then
  "$recipes/mbart.sh" --demo "${@:2}" &
  await_job
fi
begin_demo mbart_finetune
fairseq-tpu prepare translation -s en -t es --vocab-from "$pretrained/data" --out "$work/data" \
  --train "$pretrained/text/train" --valid "$pretrained/text/valid" --test "$pretrained/text/test"
train "$work/data" "${model[@]}" "${recipe[@]}" "${tiny_encoder[@]}" "${tiny_decoder[@]}" --langs en,es \
  --finetune-from-model "$pretrained/model/checkpoint_last.pt" --max-tokens 1024 --dropout 0 \
  --lr 3e-3 --warmup-updates 100 --total-num-update 1000 --max-update 1000 \
  --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
fairseq-generate "$work/data" --user-dir fairseq_tpu --tpu --batch-size 8 \
  --path "$work/model/checkpoint_best.pt" \
  --task translation_from_pretrained_bart --langs en,es --post-process sentencepiece \
  --no-progress-bar 2>"$work/generate.log" | show_translations
