"""A manifest's clips as a model hears them outside training."""

from pathlib import Path

import numpy as np
from fairseq.data.text_compressor import TextCompressionLevel, TextCompressor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.families.speech.recordings import UnreadableError


def read_manifest(path: Path, sample_rate: int) -> Clips:
    """Every clip that it lists, whole and unscaled."""
    return Clips(path, TextCompressor(TextCompressionLevel.none), sample_rate=sample_rate)


def clip_blocks(clips: Clips, index: int) -> list[np.ndarray]:
    try:
        return [clips[index]["source"].numpy()]
    except UsageError as error:
        raise UnreadableError(str(error)) from None
