"""Parse `fairseq-tpu COMMAND`. Each command imports its heavy parts only when it runs."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec

from fairseq_tpu import families
from fairseq_tpu.cli import doctor, parity, plan, prepare, vocab, weights
from fairseq_tpu.errors import UsageError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-tpu", description="Tools around `fairseq-train --user-dir fairseq_tpu --tpu`."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    kinds = prepare.add_parser(commands)
    plan.add_parser(commands)
    parity.add_parser(commands)
    doctor.add_parser(commands)
    weights.add_parsers(commands)
    vocab.add_parser(commands)
    for name in (*families.SHARED, *families.BUILT_IN):
        module = f"{families.__name__}.{name}.commands"
        if find_spec(module):
            import_module(module).add_parsers(commands, kinds)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale could not print a label.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    parser = build_parser()
    args, others = parser.parse_known_args(words)
    if others and not getattr(args, "takes_fairseq_arguments", False):
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    args.fairseq_arguments = [word for word in others if word != "--"]
    try:
        return args.run(args) or 0
    except (UsageError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print("error: out of memory", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
