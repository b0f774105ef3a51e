"""Parse `fairseq-tpu COMMAND`. Each command imports its heavy parts only when it runs."""

import argparse
import sys
from collections.abc import Sequence

from fairseq_tpu.cli import doctor, parity, plan, prepare, transcribe
from fairseq_tpu.errors import UsageError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fairseq-tpu", description="Tools around `fairseq-train --user-dir fairseq_tpu --tpu`."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    prepare.add_parser(commands)
    plan.add_parser(commands)
    parity.add_parser(commands)
    doctor.add_parser(commands)
    transcribe.add_parser(commands)
    return parser


def main(words: Sequence[str] | None = None) -> int:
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


if __name__ == "__main__":
    sys.exit(main())
