# shellcheck shell=bash
# What the recipes share. Each takes `DATA [more fairseq flags]` or `--demo [more fairseq flags]`.
set -euo pipefail

recipes=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if ! command -v fairseq-tpu >/dev/null; then
  PATH=$recipes/../.venv/bin:$PATH
fi
if ! command -v fairseq-tpu >/dev/null; then
  echo "error: fairseq_tpu is not installed; run \`make install\` first" >&2
  exit 2
fi
python=$(dirname "$(command -v fairseq-tpu)")/python
demos=${DEMO_DIR:-demo}

# Prints the comment at the top of the recipe unless the first argument is data or --demo.
check_usage() {
  case ${1:-} in
    --demo | [!-]*) return ;;
  esac
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  [[ ${1:-} == -h || ${1:-} == --help ]] && exit 0
  exit 2
}

# Becomes the trainer, which so gets the recipe's signals and gives its exit status.
# Later flags win, so the caller's come last. FAIRSEQ_TRAIN swaps the command, as in
# FAIRSEQ_TRAIN="fairseq-tpu plan --topology v5e-8".
train() {
  local command
  read -r -a command <<<"${FAIRSEQ_TRAIN:-fairseq-train}"
  exec "${command[@]}" "$1" --user-dir fairseq_tpu --tpu "${@:2}"
}

# Waits for a demo's background job and passes a stop on to it. bash would do so for no job.
await_job() {
  local first last=$! status=0 stopped=
  first=$(jobs -p %%)
  trap 'stopped=1; kill -TERM "$first" 2>/dev/null || true' TERM INT
  wait "$last" || status=$?
  if [[ $stopped ]]; then
    wait "$last" || exit
    exit 143
  fi
  trap - TERM INT
  return "$status"
}

# Starts a demo in a folder of its own, $work, and removes what its last run left there.
begin_demo() {
  work=$demos/$1
  if [[ -e $work && ! -e $work/.demo ]]; then
    echo "error: $work exists and is no demo's; move it, or set DEMO_DIR" >&2
    exit 2
  fi
  rm -rf -- "$work"
  mkdir -p -- "$work"
  touch -- "$work/.demo"
}

# Keeps the whole log in $work, and shows the lines that tell the story.
show_progress() {
  tee -a "$work/train.log" | grep --line-buffered -E '^error|Error|\| (WARNING|ERROR) \||\| (valid[^ ]*|fairseq_tpu[^ ]*) \|'
}

# Prints the sources, references and translations in the output of fairseq-generate.
show_translations() {
  awk -F '\t' '/^S-/ { print "source:      " $2 } /^T-/ { print "reference:   " $2 }
    /^D-/ { print "translation: " $3 "\n" } /^Generate/'
}

tiny_encoder=(--encoder-layers 2 --encoder-embed-dim 64 --encoder-ffn-embed-dim 256 --encoder-attention-heads 4)
tiny_decoder=(--decoder-layers 2 --decoder-embed-dim 64 --decoder-ffn-embed-dim 256 --decoder-attention-heads 4)
demo_logging=(--log-format simple --log-interval 100 --rawloss-interval 100 --no-epoch-checkpoints)

# Made-up speech, prepared in $work/data.
prepare_demo_speech() {
  "$python" "$recipes/demo_audio.py" "$work/speech"
  fairseq-tpu prepare audio "$work/speech/audio" --transcripts "$work/speech/transcripts.tsv" \
    --valid-percent 5 --out "$work/data"
}
