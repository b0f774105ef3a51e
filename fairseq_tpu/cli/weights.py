"""`fairseq-tpu import`, `export` and `average`."""

import argparse
import logging
import os
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive
from fairseq_tpu.errors import UsageError, needing_hub


def load_libraries() -> None:
    # transformers would otherwise ask the hub to convert a model that has no safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    with needing_hub():
        import transformers

    # We say ourselves which weights are missing or left over.
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    import huggingface_hub.utils

    huggingface_hub.utils.enable_progress_bars()
    # It would list all of a model's languages each time that a task is set up.
    logging.getLogger("fairseq.data.multilingual").setLevel(logging.WARNING)


def _import(args: argparse.Namespace) -> None:
    load_libraries()
    from fairseq_tpu.hub.importing import import_model

    import_model(args.model, args.out, args.revision)


def _export(args: argparse.Namespace) -> None:
    load_libraries()
    from fairseq_tpu.hub.bridge import TokenizerFlags
    from fairseq_tpu.hub.exporting import export_model

    flags = TokenizerFlags(args.source_lang, args.target_lang, args.pretokenized)
    export_model(args.checkpoint, args.out, args.data, args.user_dir, flags)


def _average(args: argparse.Namespace) -> None:
    from fairseq_tpu.saving import averaging

    paths = args.checkpoints
    if count := args.last or args.best:
        if len(paths) > 1 or os.path.isfile(paths[0]):
            raise UsageError("--last and --best take one save dir, and no checkpoints")
        paths = averaging.choose(paths[0], count, bool(args.best))
    averaging.average(paths, args.out)


def add_checkpoint_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FOLDER",
        help="has its dictionaries and tokenizer (default: the folder that it was trained on)",
    )
    parser.add_argument("--user-dir", metavar="FOLDER", help="has its task, if that is your own")


def add_parsers(commands: Any) -> None:
    summary = "turn a Hugging Face model into a fairseq checkpoint"
    parser = commands.add_parser("import", help=summary, description=summary)
    parser.add_argument("model", metavar="NAME_OR_FOLDER")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub (default: main)")
    parser.set_defaults(run=_import)

    summary = "turn a fairseq checkpoint into a folder that transformers loads"
    parser = commands.add_parser("export", help=summary, description=summary)
    add_checkpoint_arguments(parser)
    for side in ("source", "target"):
        parser.add_argument(
            f"--{side}-lang", metavar="LANG", help="of a model with several (default: its first)"
        )
    parser.add_argument(
        "--pretokenized",
        action="store_true",
        help="write a tokenizer for text that you have split into the dictionary's tokens",
    )
    parser.set_defaults(run=_export)

    summary = "average the weights of several checkpoints"
    parser = commands.add_parser("average", help=summary, description=summary)
    parser.add_argument("checkpoints", nargs="+", metavar="CHECKPOINT", help="or one save dir")
    parser.add_argument("--out", required=True, metavar="FILE", help="the checkpoint to write")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--last", type=positive, metavar="N", help="the save dir's newest N")
    which.add_argument("--best", type=positive, metavar="N", help="its N best in validation")
    parser.set_defaults(run=_average)
