"""Faults of fairseq's translation tasks that end a training run, or spoil it."""

import functools
import logging
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from fairseq_tpu.generation.rules import tags_in_output
from fairseq_tpu.patches import replaced

logger = logging.getLogger(__name__)


def only_for_inference(set_decoder_beam_size: Callable[..., None]) -> Callable[..., None]:
    """BART, once told the beam, takes each `beam` rows of any batch to share one source.

    That only saves work in generation, so a model that can still train is not told.
    """

    @functools.wraps(set_decoder_beam_size)
    def mended(self: Any, beam_size: int) -> None:
        models = [model for model in self.models if getattr(model, "_is_generation_fast", False)]
        set_decoder_beam_size(SimpleNamespace(models=models), beam_size)

    return mended


def without_language_tags(score: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(score)
    def mended(self: Any, generator: Any, sample: Any, model: Any) -> Any:
        tags = tags_in_output(generator, self.tgt_dict)
        string = functools.partial(self.tgt_dict.string, extra_symbols_to_ignore=tags)
        with replaced(self.tgt_dict, "string", string):
            return score(self, generator, sample, model)

    return mended


def each_part_once(concatenate: Callable[..., Any]) -> Callable[..., Any]:
    def mended(datasets: Sequence[Any], sample_ratios: Sequence[int]) -> Any:
        ratios = list(sample_ratios)
        if ratios[0] == -1:
            logger.info("without --upsample-primary, each of the %d parts counts once", len(ratios))
            ratios[0] = 1
        return concatenate(datasets, ratios)

    return mended
