#!/usr/bin/env bash
# Fine-tune the model of recipes/wav2vec2.sh with CTC, as for 100 hours of speech.
#
#   recipes/wav2vec2_ctc.sh DATA --w2v-path MODEL.pt [more fairseq flags]
#   recipes/wav2vec2_ctc.sh --demo      pretrains and fine-tunes a small model; needs no TPU
#
# DATA is from `fairseq-tpu prepare audio --transcripts FILE`.
source "$(dirname "$0")/common.sh"
check_usage "$@"

recipe=(
  --task audio_finetuning --labels ltr --arch wav2vec_ctc --criterion ctc --zero-infinity
  --sentence-avg --best-checkpoint-metric wer --skip-invalid-size-inputs-valid-test
  --optimizer adam --adam-betas '(0.9, 0.98)' --required-batch-size-multiple 1
  --lr-scheduler tri_stage --phase-ratio '[0.1, 0.4, 0.5]' --final-lr-scale 0.05
)

if [[ $1 != --demo ]]; then
  train "$1" "${recipe[@]}" --bf16 --apply-mask --mask-prob 0.65 --mask-channel-prob 0.5 \
    --mask-channel-length 64 --layerdrop 0.1 --activation-dropout 0.1 --feature-grad-mult 0 \
    --max-tokens 1600000 --update-freq 2 --num-workers 12 --lr 3e-5 --max-update 80000 \
    --no-epoch-checkpoints "${@:2}"
fi

pretrained=$demos/wav2vec2
if [[ ! -e $pretrained/model/checkpoint_last.pt ]]; then
  "$recipes/wav2vec2.sh" --demo "${@:2}" &
  await_job
fi
begin_demo wav2vec2_ctc
train "$pretrained/data" "${recipe[@]}" --w2v-path "$pretrained/model/checkpoint_last.pt" \
  --max-tokens 200000 --num-batch-buckets 2 --lr 3e-3 --max-update 500 \
  --save-dir "$work/model" "${demo_logging[@]}" "${@:2}" | show_progress &
await_job
echo "said:"
head -n 3 "$pretrained/speech/transcripts.tsv"
echo "heard:"
fairseq-tpu transcribe "$work/model/checkpoint_best.pt" "$pretrained"/speech/audio/000[0-2].flac \
  2>"$work/transcribe.log"
