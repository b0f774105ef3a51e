"""`fairseq-tpu vocab`."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.cli.weights import add_checkpoint_arguments, load_libraries
from fairseq_tpu.config.arguments import positive
from fairseq_tpu.errors import UsageError


def _run(args: argparse.Namespace) -> None:
    if not (args.add_langs or args.extend_to or args.trim_to):
        raise UsageError("there is nothing to change; give --add-langs, --extend-to or --trim-to")
    if args.subwords and not args.extend_to:
        raise UsageError("--subwords are learned from the text of --extend-to; give that too")
    load_libraries()
    from fairseq_tpu.preparing.vocab.resizing import VocabJob, change_vocabulary

    job = VocabJob(
        checkpoint=args.checkpoint,
        out=args.out,
        data=args.data,
        user_dir=args.user_dir,
        languages=[x.strip() for listed in args.add_langs for x in listed.split(",")],
        extend_to=args.extend_to,
        subwords=args.subwords,
        trim_to=args.trim_to,
        text_key=args.text,
    )
    change_vocabulary(job)


def add_parser(commands: Any) -> None:
    summary = "add languages and pieces to a model, or trim it to the pieces of a corpus"
    parser = commands.add_parser("vocab", help=summary, description=summary)
    add_checkpoint_arguments(parser)
    parser.add_argument(
        "--add-langs",
        action="append",
        default=[],
        metavar="LANG[=OLD],...",
        help="add these tags; each starts as a copy of OLD's, or else as the mean of all",
    )
    texts = {"type": Path, "nargs": "+", "action": "extend", "default": [], "metavar": "FILE"}
    parser.add_argument("--extend-to", **texts, help="add the pieces that these texts lack")
    parser.add_argument(
        "--subwords",
        type=positive,
        default=0,
        metavar="N",
        help="also learn up to N longer pieces from those texts",
    )
    parser.add_argument(
        "--trim-to", **texts, help="keep only the pieces that these and --extend-to's texts need"
    )
    parser.add_argument("--text", metavar="KEY", help="in JSON Lines, the text's key")
    parser.set_defaults(run=_run)
