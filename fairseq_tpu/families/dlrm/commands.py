"""`fairseq-tpu prepare criteo`."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive


def _criteo(args: argparse.Namespace) -> None:
    from fairseq_tpu.families.dlrm.criteo import prepare_criteo

    prepare_criteo(args.file, args.out, args.max_ind_range)


def add_parsers(commands: Any, kinds: Any) -> None:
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
