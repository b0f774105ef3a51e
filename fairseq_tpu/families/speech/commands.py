"""`fairseq-tpu prepare audio` and `fairseq-tpu transcribe`."""

import argparse
import contextlib
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from fairseq_tpu.arguments import positive
from fairseq_tpu.chips import count_tpu_chips
from fairseq_tpu.options import POD, PluginConfig, add_flags

_OF_THE_RUNTIME = (*POD, "compile_cache")


def _audio(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.speech.preparing import Spelling, prepare_audio

    prepare_audio(
        args.folder,
        args.out,
        args.transcripts,
        args.valid_percent,
        args.sample_rate,
        Spelling(args.vocab_from, args.parentheses, args.keep_case, args.allow_unknown),
    )


def _transcribe(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.speech.transcribing import transcribe
    from fairseq_tpu.hub.loading import load_model
    from fairseq_tpu.xla import runtime

    asked = args.tpu or args.bf16 or args.distributed_world_size or args.num_hosts
    if asked and args.generate_on_host:
        print("transcribing on the host, in fp32, because of --generate-on-host", file=sys.stderr)
    loaded, devices = load_model(args.model, args.data, args.user_dir), None
    if (asked or count_tpu_chips()) and not args.generate_on_host:
        options = PluginConfig(parity=not args.bf16, **{x: vars(args)[x] for x in _OF_THE_RUNTIME})
        options.check()
        devices = runtime.start_for_inference(options, args.distributed_world_size)
    texts = transcribe(loaded, args.audio, devices, args.bf16)
    progress = tqdm(texts, total=len(args.audio), unit=" clips", delay=5, disable=None)
    with devices.pod.working() if devices else contextlib.nullcontext():
        for path, text in zip(args.audio, progress, strict=True):
            tqdm.write(f"{path}\t{text}")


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
    audio.add_argument(
        "--vocab-from",
        type=Path,
        metavar="FOLDER",
        help="use the letters of this prepared or imported folder",
    )
    audio.add_argument(
        "--allow-unknown",
        action="store_true",
        help="with --vocab-from, train the letters that it lacks as <unk>",
    )
    audio.add_argument(
        "--parentheses",
        choices=("spoken", "unspoken"),
        help="what words in parentheses are, other than usual sounds such as (laughter)",
    )
    audio.add_argument("--keep-case", action="store_true", help="leave each letter's case as it is")
    audio.add_argument("--valid-percent", type=float, default=1, metavar="P", help="(default: 1)")
    audio.add_argument(
        "--sample-rate", type=positive, default=16000, metavar="HZ", help="(default: 16000)"
    )
    audio.set_defaults(run=_audio)

    summary = "transcribe audio files with a model that is fine-tuned with CTC, greedily"
    parser = commands.add_parser("transcribe", help=summary, description=summary)
    parser.add_argument("model", help="a checkpoint of wav2vec_ctc or hubert_ctc")
    parser.add_argument("audio", type=Path, nargs="+")
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="has its letters, if the checkpoint lacks them"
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
    parser.set_defaults(run=_transcribe)
