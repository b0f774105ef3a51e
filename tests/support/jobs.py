"""Tiny models, so that a compile takes a second or two."""

ENCODER = (
    "--encoder-layers 1 --encoder-embed-dim 16 --encoder-ffn-embed-dim 32 "
    "--encoder-attention-heads 2"
)
DECODER = ENCODER.replace("encoder", "decoder")
PRE_NORM = "--encoder-normalize-before --decoder-normalize-before"
ADAM = "--optimizer adam --adam-eps 1e-6 --lr 1e-2"
SMOOTHED = "--criterion label_smoothed_cross_entropy --label-smoothing 0.1"
TRANSFORMER = f"--arch transformer {ENCODER} {DECODER} {PRE_NORM} --share-all-embeddings"
TRANSLATION = f"{TRANSFORMER} {SMOOTHED} {ADAM}"
SMALL_BATCHES = "--max-tokens 96 --num-batch-buckets 2 --required-batch-size-multiple 1"
ONE_SHAPE = "--batch-size 4 --num-batch-buckets 1"
BART = f"--arch mbart_base {ENCODER} {DECODER} {PRE_NORM} {ADAM} --lr 3e-3"
NOISE = "--mask 0.35 --mask-length span-poisson --replace-length 1 --permute-sentences 1 --rotate 0"
MBART = (
    f"--task multilingual_denoising {BART} {NOISE} --add-lang-token --langs en,es "
    "--tokens-per-sample 32 --sample-break-mode complete --multilang-sampling-alpha 0.5"
)
ROBERTA = (
    f"--task masked_lm --criterion masked_lm --arch roberta_base {ENCODER} {ADAM} "
    "--tokens-per-sample 32"
)
LM = f"--task language_modeling --arch transformer_lm {DECODER} {ADAM} --tokens-per-sample 32"
WAV2VEC = (
    "--task audio_pretraining --criterion wav2vec --infonce --loss-weights [0.1,10] "
    f"--arch wav2vec2 {ENCODER} "
    "--log-keys \"['prob_perplexity','code_perplexity','temp']\" --quantize-targets --final-dim 16 "
    "--conv-feature-layers '[(16, 40, 20), (16, 16, 16)]' --conv-pos 8 --conv-pos-groups 2 "
    "--latent-vars 8 --latent-temp '(2, 0.5, 0.98)' --num-negatives 10 --mask-length 3 "
    "--optimizer adam --adam-eps 1e-6 --lr 1e-3"
)
CTC = (
    "--task audio_finetuning --labels ltr --criterion ctc --zero-infinity --arch wav2vec_ctc "
    "--apply-mask --mask-length 2 --mask-prob 0.2 --feature-grad-mult 0.1 "
    "--optimizer adam --adam-eps 1e-6 --lr 3e-3"
)
WAVEFORM = (
    f"{ENCODER} --conv-feature-layers '[(8, 40, 20), (8, 16, 16)]' --conv-pos 8 "
    "--conv-pos-groups 2 --mask-length 3 --optimizer adam --adam-eps 1e-6 --lr 1e-3"
)
FCONV = (
    f"--arch fconv {ADAM} --encoder-embed-dim 8 --decoder-embed-dim 8 --decoder-out-embed-dim 8 "
    "--encoder-layers '[(8, 3)]' --decoder-layers '[(8, 3)]'"
)
