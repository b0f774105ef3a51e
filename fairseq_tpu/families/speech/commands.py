"""`fairseq-tpu prepare audio`, `prepare ngrams` and `transcribe`."""

import argparse
import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive
from fairseq_tpu.config.options import POD, PluginConfig, add_flags, flag_name
from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import count_tpu_chips

_OF_THE_RUNTIME = (*POD, "compile_cache")
_SEARCH_DEFAULTS: dict[str, Any] = {"lm_weight": 0.5, "word_score": 1.5, "beam": 100}


def _finite(text: str) -> float:
    with contextlib.suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is no number")


def seconds(text: str) -> float:
    if _finite(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is less than one second")
    return float(text)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    """How a checkpoint is loaded, and where it runs."""
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="has its dictionary, if the checkpoint lacks it"
    )
    parser.add_argument("--user-dir", metavar="FOLDER", help="has its task or model, if your own")
    switches = {
        "--tpu": "run on the devices, which is the default on a machine with TPU chips",
        "--bf16": "run on the devices, in bf16",
        "--generate-on-host": "run on the CPU, even with chips",
    }
    for name, text in switches.items():
        parser.add_argument(name, action="store_true", help=text)
    parser.add_argument(
        "--distributed-world-size",
        type=positive,
        default=0,
        metavar="N",
        help="without chips, run on N virtual devices",
    )
    add_flags(parser, *_OF_THE_RUNTIME)


def asks_for_devices(args: argparse.Namespace) -> bool:
    return bool(args.tpu or args.bf16 or args.distributed_world_size or args.num_hosts)


@contextlib.contextmanager
def chosen_devices(args: argparse.Namespace) -> Iterator[Any]:
    """Those that the flags of `add_model_flags` name, or None for the host."""
    from fairseq_tpu.xla import runtime

    if asks_for_devices(args) and args.generate_on_host:
        print("running on the host, in fp32, because of --generate-on-host", file=sys.stderr)
    if args.generate_on_host or not (asks_for_devices(args) or count_tpu_chips()):
        yield None
        return
    options = PluginConfig(parity=not args.bf16, **{x: vars(args)[x] for x in _OF_THE_RUNTIME})
    options.check()
    devices = runtime.start_for_inference(options, args.distributed_world_size)
    with devices.pod.working():
        yield devices


def _audio(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.speech.preparing import Spelling, prepare_audio

    prepare_audio(
        args.folder,
        args.out,
        args.transcripts,
        args.valid_percent,
        args.sample_rate,
        Spelling(args.vocab_from, args.parentheses, args.keep_case, args.allow_unknown),
        args.test_percent,
        args.max_seconds,
    )


def _ngrams(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.speech.ngrams import prepare_ngrams

    prepare_ngrams(args.text, args.out, args.order, args.vocab_from, args.parentheses)


def _transcribe(args: argparse.Namespace) -> None:
    search = {name: vars(args)[name] for name in _SEARCH_DEFAULTS if vars(args)[name] is not None}
    if search and not args.lm:
        raise UsageError(f"{flag_name(next(iter(search)))} has no effect without --lm")
    if args.parentheses and not args.references:
        raise UsageError("--parentheses has no effect without --references")

    from fairseq_tpu.families.speech.decoding import LanguageModel
    from fairseq_tpu.families.speech.inference import Inference
    from fairseq_tpu.families.speech.references import list_recordings
    from fairseq_tpu.families.speech.transcribing import decoder_for, transcribe
    from fairseq_tpu.hub.loading import load_model

    loaded = load_model(args.model, args.data, args.user_dir)
    decoder = decoder_for(loaded, args.lm and LanguageModel(args.lm, **_SEARCH_DEFAULTS | search))
    recordings = list_recordings(args.audio, loaded, args.references, args.parentheses)
    with chosen_devices(args) as devices:
        inference = Inference(loaded.model, loaded.task.cfg, args.window, devices, args.bf16)
        failures = transcribe(recordings, inference, decoder, args.word_times)
    if failures:
        raise UsageError(
            f"{len(failures)} of {len(recordings)} recordings have no transcript, and count in no "
            f"score: {failures[0]}"
        )


def _add_vocab_from(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--vocab-from",
        type=Path,
        metavar="FOLDER",
        help="use the letters of this prepared or imported folder",
    )


def _add_parentheses(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--parentheses",
        choices=("spoken", "unspoken"),
        help="what words in parentheses are, other than usual sounds such as (laughter)",
    )


def _add_audio(kinds: Any) -> None:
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
    _add_vocab_from(audio)
    audio.add_argument(
        "--allow-unknown",
        action="store_true",
        help="with --vocab-from, train the letters that it lacks as <unk>",
    )
    _add_parentheses(audio)
    audio.add_argument("--keep-case", action="store_true", help="leave each letter's case as it is")
    audio.add_argument("--valid-percent", type=float, default=1, metavar="P", help="(default: 1)")
    audio.add_argument(
        "--test-percent", type=float, default=0, metavar="P", help="(default: 0, no test split)"
    )
    audio.add_argument(
        "--sample-rate",
        type=positive,
        default=16000,
        metavar="HZ",
        help="the model's; recordings at another rate are resampled (default: 16000)",
    )
    audio.add_argument(
        "--max-seconds",
        type=seconds,
        metavar="S",
        help="cut longer recordings at pauses (default: 30); with --transcripts, skip them",
    )
    audio.set_defaults(run=_audio)


def _add_ngrams(kinds: Any) -> None:
    summary = "an n-gram model of text, for `transcribe --lm`"
    parser = kinds.add_parser("ngrams", help=summary, description=f"Estimate {summary}.")
    parser.add_argument("text", type=Path, nargs="+", help="with one sentence on each line")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument("--order", type=int, choices=range(2, 7), default=3, help="(default: 3)")
    _add_vocab_from(parser)
    _add_parentheses(parser)
    parser.set_defaults(run=_ngrams)


def _add_transcribe(commands: Any) -> None:
    summary = "transcribe recordings with a model that is fine-tuned with CTC, and score it"
    parser = commands.add_parser("transcribe", help=summary, description=summary)
    parser.add_argument("model", help="a checkpoint of wav2vec_ctc or hubert_ctc")
    parser.add_argument(
        "audio",
        type=Path,
        nargs="+",
        help="recordings, folders of them, or manifests such as test.tsv, which are scored too",
    )
    parser.add_argument(
        "--references",
        type=Path,
        metavar="FILE",
        help="lines of a recording's path or name, a tab and its text; prints WER and CER",
    )
    _add_parentheses(parser)
    parser.add_argument(
        "--word-times",
        action="store_true",
        help="print a line for each word: the path, its start and end in seconds, and the word",
    )
    parser.add_argument(
        "--window",
        type=seconds,
        default=20,
        metavar="SECONDS",
        help="hear longer recordings in overlapping windows of this (default: %(default)s)",
    )
    parser.add_argument("--lm", type=Path, metavar="FILE", help="an n-gram model, ARPA or KenLM's")
    for name, kind, text in (
        ("lm_weight", _finite, "multiplies its log-probabilities"),
        ("word_score", _finite, "is added for each word"),
        ("beam", positive, "hypotheses that the search keeps"),
    ):
        default, flag = _SEARCH_DEFAULTS[name], flag_name(name)
        parser.add_argument(flag, type=kind, metavar="N", help=f"{text} (default: {default})")
    add_model_flags(parser)
    parser.set_defaults(run=_transcribe)


def add_parsers(commands: Any, kinds: Any) -> None:
    _add_audio(kinds)
    _add_ngrams(kinds)
    _add_transcribe(commands)
