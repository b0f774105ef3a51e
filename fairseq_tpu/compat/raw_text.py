"""Raw text for `fairseq-interactive`, through the tokenizer that lies in a prepared folder."""

import functools
import logging
import os
import re
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fairseq.data import encoders

from fairseq_tpu.files.prepared_folder import DESCRIPTION
from fairseq_tpu.hub import tokenizer_files

logger = logging.getLogger(__name__)

_PIECES, _NUMBERS = re.compile("\N{LOWER ONE EIGHTH BLOCK}"), re.compile(r"^(\d+|<\w+>| )+$")


class _UnlessEncoded:
    """Stands in for `--bpe`. The first line tells whether the input has been through it already."""

    def __init__(self, options: Namespace, encoded: re.Pattern[str]) -> None:
        self._options, self._encoded = options, encoded
        self._is_raw: bool | None = None

    @functools.cached_property
    def _bpe(self) -> Any:
        logger.info("the input is raw text, and takes the data's --bpe %s", self._options.bpe)
        return encoders.build_bpe(self._options)

    def encode(self, line: str) -> str:
        if self._is_raw is None and line.strip():
            self._is_raw = not self._encoded.search(line)
        return self._bpe.encode(line) if self._is_raw else line

    def decode(self, line: str) -> str:
        """--post-process may have decoded it."""
        return self._bpe.decode(line) if self._is_raw and self._encoded.search(line) else line


def _of_folder(folder: Path) -> _UnlessEncoded | None:
    if not (folder / DESCRIPTION).exists():
        return None
    if pieces := tokenizer_files.pieces_in(folder):
        options = Namespace(bpe="sentencepiece", sentencepiece_model=str(pieces))
        return _UnlessEncoded(options, _PIECES)
    if (numbers := folder / tokenizer_files.NUMBERS).exists():
        merges = folder / tokenizer_files.MERGES
        options = Namespace(bpe="gpt2", gpt2_encoder_json=str(numbers), gpt2_vocab_bpe=str(merges))
        return _UnlessEncoded(options, _NUMBERS)
    return None


def or_the_folders(build_bpe: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(build_bpe)
    def mended(self: Any, args: Any) -> Any:
        data = getattr(getattr(self, "cfg", None), "data", None)
        bpe = build_bpe(self, args)
        return _of_folder(Path(data.split(os.pathsep)[0])) if bpe is None and data else bpe

    return mended
