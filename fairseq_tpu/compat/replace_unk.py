"""`--replace-unk`, which in fairseq 0.12.2 gets no alignments, and misreads them if it does."""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Sequence

from fairseq_tpu.errors import Refusal

logger = logging.getLogger(__name__)

_WITHOUT_A_FILE = "@@ "
"""What fairseq's parser makes of the bare flag, and would then open."""


def settle(args: Namespace) -> None:
    if getattr(args, "replace_unk", None) is None:
        return
    if hasattr(args, "buffer_size") or args.dataset_impl != "raw":
        raise Refusal(
            "--replace-unk copies source words, which only fairseq-generate keeps, and only with "
            "--dataset-impl raw; use that, or drop the flag"
        )
    if args.post_process or getattr(args, "bpe", None) or args.print_alignment == "soft":
        raise Refusal(
            "--replace-unk needs hard alignments of whole words; drop --post-process, "
            "--remove-bpe, --bpe and --print-alignment soft"
        )
    if args.replace_unk == _WITHOUT_A_FILE:
        args.replace_unk = ""
    if args.print_alignment is None:
        logger.warning("--replace-unk switches --print-alignment on")
        args.print_alignment = "hard"


def by_pairs(replace_unk: Callable[..., str]) -> Callable[..., str]:
    @functools.wraps(replace_unk)
    def mended(
        hypo_str: str,
        src_str: str,
        alignment: Sequence[tuple[int, int]] | None,
        align_dict: dict[str, str],
        unk: str,
    ) -> str:
        if not isinstance(alignment, list):
            raise Refusal("--replace-unk needs alignments, and this task's search gives none")
        sources = {target: source for source, target in alignment}
        return replace_unk(hypo_str, src_str, sources, align_dict, unk)

    return mended
