"""`fairseq-tpu prepare`: from raw files to a folder that a task reads."""

import argparse
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _text_parser(kinds: Any, name: str, summary: str, files: str) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}. The text is UTF-8 with one sentence per "
        f"line, in {files}; compressed files and pipes are read too.",
    )
    for split in ("train", "valid", "test"):
        parser.add_argument(
            f"--{split}",
            type=Path,
            required=split != "test",
            metavar="PREFIX",
            help=f"the {split} text",
        )
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    vocabulary = parser.add_mutually_exclusive_group()
    vocabulary.add_argument(
        "--vocab-size",
        type=positive,
        default=32000,
        metavar="N",
        help="at most N pieces (default: 32000)",
    )
    vocabulary.add_argument(
        "--vocab-from",
        type=Path,
        metavar="FOLDER",
        help="use the pieces and dictionary of this prepared folder",
    )
    return parser


def _translation(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing import text

    text.prepare_translation(_job(args), args.source_lang, args.target_lang)


def _multilingual(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing import text

    text.prepare_multilingual(_job(args), args.langs.split(","))


def _monolingual(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing import text

    text.prepare_monolingual(_job(args))


def _audio(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing.audio import prepare_audio

    prepare_audio(args.folder, args.out, args.transcripts, args.valid_percent, args.sample_rate)


def _criteo(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing.criteo import prepare_criteo

    prepare_criteo(args.file, args.out, args.max_ind_range)


def _job(args: argparse.Namespace) -> Any:
    from fairseq_tpu.preparing.text import TextJob

    splits = {name: path for name in ("train", "valid", "test") if (path := getattr(args, name))}
    return TextJob(splits, args.out, args.vocab_size, args.vocab_from)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser("prepare", help="turn raw data into a folder that a task reads")
    kinds = parser.add_subparsers(required=True, metavar="KIND")

    pairs = _text_parser(kinds, "translation", "line-aligned text, for translation", "PREFIX.LANG")
    pairs.add_argument("-s", "--source-lang", required=True, metavar="LANG")
    pairs.add_argument("-t", "--target-lang", required=True, metavar="LANG")
    pairs.set_defaults(run=_translation)

    many = _text_parser(
        kinds, "multilingual", "text in several languages, for mBART", "PREFIX.LANG"
    )
    many.add_argument("--langs", required=True, metavar="LANG,LANG")
    many.set_defaults(run=_multilingual)

    summary = "text in one language, for BART, RoBERTa and language models"
    _text_parser(kinds, "monolingual", summary, "the file PREFIX").set_defaults(run=_monolingual)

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

    summary = "Criteo's click log, for DLRM"
    clicks = kinds.add_parser("criteo", help=summary, description=f"Convert {summary}.")
    clicks.add_argument(
        "file", type=Path, help="lines of a label, 13 integers and 26 hashes; may be compressed"
    )
    clicks.add_argument("--out", type=Path, required=True, help="the folder to write")
    clicks.add_argument(
        "--max-ind-range", type=positive, metavar="N", help="take each hash modulo N"
    )
    clicks.set_defaults(run=_criteo)
