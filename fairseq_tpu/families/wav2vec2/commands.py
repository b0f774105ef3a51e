"""`fairseq-tpu prepare audio` and `fairseq-tpu transcribe`."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.arguments import positive
from fairseq_tpu.errors import UsageError


def _audio(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.speech.preparing import prepare_audio

    prepare_audio(args.folder, args.out, args.transcripts, args.valid_percent, args.sample_rate)


def _transcribe(args: argparse.Namespace) -> None:
    """fairseq's own speech decoder needs flashlight, even to be greedy."""
    import soundfile
    import torch
    from fairseq import checkpoint_utils
    from fairseq.data.data_utils import post_process
    from fairseq.models.wav2vec import Wav2VecCtc

    from fairseq_tpu.families.speech.backbone import backbone_of
    from fairseq_tpu.families.speech.ctc import collapse

    (model,), cfg, task = checkpoint_utils.load_model_ensemble_and_task([str(args.model)])
    if not isinstance(model, Wav2VecCtc):
        raise UsageError(f"{args.model} is no wav2vec_ctc model; fine-tune it first")
    model.eval()
    for path in args.audio:
        try:
            samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise UsageError(f"{path} cannot be read: {error.error_string}") from None
        if rate != cfg.task.sample_rate:
            raise UsageError(
                f"{path} is sampled at {rate} Hz; resample it to {cfg.task.sample_rate}"
            )
        source, letters = torch.from_numpy(samples.mean(axis=1))[None], []
        if backbone_of(model.w2v_encoder.w2v_model).kept_frames(len(samples)) > 0:
            if cfg.task.normalize:
                source = torch.nn.functional.layer_norm(source, source.shape)
            with torch.no_grad():
                logits = model.get_logits(model(source=source, padding_mask=None))
            letters = collapse(logits[:, 0].argmax(dim=-1), task.target_dictionary.bos())
        text = post_process(task.target_dictionary.string(letters), cfg.criterion.post_process)
        print(f"{path}\t{text}")


def add_parsers(commands: Any, kinds: Any) -> None:
    summary = "a folder of audio, for wav2vec 2.0"
    audio = kinds.add_parser("audio", help=summary, description=f"Write manifests for {summary}.")
    audio.add_argument("folder", type=Path, help="searched with its subfolders")
    audio.add_argument("--out", type=Path, required=True, help="the folder to write")
    audio.add_argument(
        "--transcripts",
        type=Path,
        metavar="FILE",
        help="lines of a clip's path or name, a tab and its text; adds letter labels",
    )
    audio.add_argument("--valid-percent", type=float, default=1, metavar="P", help="(default: 1)")
    audio.add_argument(
        "--sample-rate", type=positive, default=16000, metavar="HZ", help="(default: 16000)"
    )
    audio.set_defaults(run=_audio)

    summary = "transcribe audio files with a fine-tuned wav2vec 2.0, greedily and on the CPU"
    parser = commands.add_parser("transcribe", help=summary, description=summary)
    parser.add_argument("model", type=Path, help="a checkpoint of recipes/wav2vec2_ctc.sh")
    parser.add_argument("audio", type=Path, nargs="+")
    parser.set_defaults(run=_transcribe)
