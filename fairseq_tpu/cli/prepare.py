"""`fairseq-tpu prepare`: from raw files to a folder that a task reads."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.arguments import positive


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


def _job(args: argparse.Namespace) -> Any:
    from fairseq_tpu.preparing.text import TextJob

    splits = {name: path for name in ("train", "valid", "test") if (path := getattr(args, name))}
    return TextJob(splits, args.out, args.vocab_size, args.vocab_from)


def add_parser(commands: Any) -> Any:
    """Returns the kinds of data, to which a family may add."""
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

    return kinds
