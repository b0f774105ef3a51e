"""`fairseq-tpu prepare`: from raw files to a folder that a task reads."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive


def _run(args: argparse.Namespace) -> None:
    from fairseq_tpu.preparing import text
    from fairseq_tpu.preparing.classification import prepare_classification
    from fairseq_tpu.preparing.columns import Columns
    from fairseq_tpu.preparing.encoder import TextJob

    splits = {name: path for name in ("train", "valid", "test") if (path := getattr(args, name))}
    job = TextJob(splits, args.out, args.vocab_size, args.vocab_from)
    if args.kind == "translation":
        text.prepare_translation(job, args.source_lang, args.target_lang, args.text)
    elif args.kind == "pairs":
        text.prepare_pairs(job, args.lang_pairs, args.text)
    elif args.kind == "multilingual":
        text.prepare_multilingual(job, args.langs.split(","), args.text)
    elif args.kind == "monolingual":
        text.prepare_monolingual(job, args.text)
    else:
        columns = Columns(args.text, args.label, not args.no_header, args.regression, args.classes)
        prepare_classification(job, columns)


def _text_parser(
    kinds: Any, name: str, summary: str, files: str, unit: str = "sentence or document per line"
) -> argparse.ArgumentParser:
    parser = kinds.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}. The text is UTF-8 with one {unit}, "
        f"in {files}; JSON Lines, compressed files and pipes are read too.",
    )
    for split in ("train", "valid", "test"):
        parser.add_argument(
            f"--{split}",
            type=Path,
            required=split != "test",
            metavar="PREFIX" if "PREFIX" in files else "FILE",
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
        help="use the tokenizer and dictionary of this prepared or imported folder",
    )
    parser.set_defaults(run=_run, kind=name)
    return parser


def _listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",")]


def _add_classification(kinds: Any) -> None:
    summary = "a table of texts and labels, for classification or regression"
    parser = _text_parser(kinds, "classification", summary, "a CSV or TSV file", "example per row")
    parser.add_argument(
        "--text",
        type=_listed,
        default=[],
        metavar="COLUMN[,COLUMN]",
        help="by name, or by number from 1 (default: the text, where that is plain)",
    )
    parser.add_argument(
        "--label",
        type=_listed,
        default=[],
        metavar="COLUMN",
        help="several, with --regression (default: label, or GLUE's name for it)",
    )
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--regression", action="store_true", help="the labels are scores")
    kind.add_argument(
        "--classes",
        action="store_true",
        help="each label is a class, even if it looks like a score, a gap or another label",
    )
    parser.add_argument("--no-header", action="store_true", help="the first row is an example")


def add_parser(commands: Any) -> Any:
    """Returns the kinds of data, to which a family may add."""
    parser = commands.add_parser("prepare", help="turn raw data into a folder that a task reads")
    kinds = parser.add_subparsers(required=True, metavar="KIND")

    pairs = _text_parser(kinds, "translation", "line-aligned text, for translation", "PREFIX.LANG")
    pairs.add_argument("-s", "--source-lang", required=True, metavar="LANG")
    pairs.add_argument("-t", "--target-lang", required=True, metavar="LANG")

    summary = "line-aligned text in several language pairs, for one model"
    several = _text_parser(kinds, "pairs", summary, "PREFIX.PAIR.LANG or else PREFIX.LANG")
    several.add_argument("--lang-pairs", type=_listed, required=True, metavar="LANG-LANG,...")

    summary = "text in several languages, for mBART"
    many = _text_parser(kinds, "multilingual", summary, "PREFIX.LANG")
    many.add_argument("--langs", required=True, metavar="LANG,LANG")

    for parallel in (pairs, several, many):
        parallel.add_argument(
            "--text",
            type=_listed,
            default=[],
            metavar="KEY[,KEY]",
            help="in JSON Lines, the key of each language's text (default: the language, or text)",
        )

    summary = "text in one language, for BART, RoBERTa and language models"
    one = _text_parser(kinds, "monolingual", summary, "the file PREFIX")
    one.add_argument("--text", metavar="KEY", help="in JSON Lines, the text's key (default: text)")
    _add_classification(kinds)

    return kinds
