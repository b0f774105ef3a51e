"""`MaskTokensDataset` for many examples at once, with the very draws that it makes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from fairseq import data

from fairseq_tpu.data.batching.ragged import Ragged, spread
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.bulk import BulkReader, Examples, examples_of
from fairseq_tpu.data.sources.mapped import Reader, is_plain, reader_of

_MASKED = (data.LRUCacheDataset, data.MaskTokensDataset)
_ENTRIES = {
    "id": (data.IdDataset,),
    "net_input.src_tokens": (data.RightPadDataset, *_MASKED),
    "net_input.src_lengths": (data.NumelDataset, *_MASKED),
    "target": (data.RightPadDataset, *_MASKED),
    "nsentences": (data.NumSamplesDataset,),
    "ntokens": (data.NumelDataset, *_MASKED),
}
_SHARED = ("dataset", "seed", "mask_prob", "mask_whole_words", "mask_multiple_length", "mask_stdev")
"""What source and target must agree on, to mask the same places."""


def _innermost(dataset: Any, kinds: Sequence[type]) -> Any:
    """None unless it is wrapped in just these."""
    if not is_plain(dataset, kinds[0]):
        return None
    return _innermost(dataset.dataset, kinds[1:]) if kinds[1:] else dataset


def masked_reader(dataset: Any) -> BulkReader | None:
    """For a data set that is built as the task `masked_lm` builds it."""
    nested = _innermost(dataset, (data.SortDataset, data.NestedDictionaryDataset))
    if nested is None or nested.defn.keys() != _ENTRIES.keys():
        return None
    found = {name: _innermost(nested.defn[name], kinds) for name, kinds in _ENTRIES.items()}
    if any(value is None for value in found.values()):
        return None
    source, target = found["net_input.src_tokens"], found["target"]
    if any(getattr(source, name) is not getattr(target, name) for name in _SHARED):
        return None
    text = is_plain(source.dataset, data.LRUCacheDataset) and reader_of(source.dataset.dataset)
    return _Masker(source, text) if text else None


class _Masker:
    def __init__(self, stock: Any, text: Reader) -> None:
        self._stock, self._text, self._random = stock, text, np.random.RandomState(0)
        self._draws_per_word = (stock.random_token_prob > 0) + (stock.leave_unmasked_prob > 0)
        """How many numbers stock draws for each word, to settle what becomes of a masked one."""
        if stock.random_token_prob > 0:
            self._ladder = stock.weights.cumsum()
            self._ladder /= self._ladder[-1]

    def _draw(self, index: int, words: int, tokens: int) -> tuple[np.ndarray, Any, np.ndarray]:
        """Where runs of masks start, how long they are, and the uniform numbers that follow."""
        stock, random = self._stock, self._random
        random.seed(int(hash((stock.seed, stock.epoch, index)) % 1e6))
        run = stock.mask_multiple_length
        starts = int(stock.mask_prob * words / run + random.random_sample())
        places = random.permutation(words)[:starts]
        runs = random.normal(run, stock.mask_stdev, starts) if stock.mask_stdev > 0 else None
        return places, runs, random.random_sample(self._draws_per_word * words + tokens)

    def __call__(self, batches: Sequence[Batch], shape: Shape) -> Examples | None:
        stock, indices = self._stock, examples_of(batches)
        text = self._text(indices)
        begins = np.ones(len(text.values), bool)
        if stock.mask_whole_words is not None:
            begins = stock.mask_whole_words.numpy().astype(bool)[text.values]
        if (text.values == stock.mask_idx).any() or not begins[text.starts].all():
            return None  # Stock refuses these.
        words = Ragged(np.flatnonzero(begins), text.count(begins))
        drawn = map(self._draw, indices.tolist(), words.lengths.tolist(), text.lengths.tolist())
        places, runs, numbers = zip(*drawn, strict=True)
        masked = self._masked_words(words, Ragged.of(places), runs)
        owners, uniform = words.ends.searchsorted(masked, "right"), Ragged.of(numbers)
        draw_places = (uniform.starts - words.starts)[owners] + masked
        kept, replaced = self._fates(uniform.values, draw_places, words.lengths[owners])

        bounds = np.append(words.values, len(begins))
        sizes = bounds[masked + 1] - bounds[masked]
        hidden = spread(bounds[masked], sizes)
        source, target = text.values.copy(), np.full_like(text.values, stock.pad_idx)
        target[hidden] = text.values[hidden]
        source[hidden[np.repeat(~kept, sizes)]] = stock.mask_idx
        if replaced.any():
            counts = np.bincount(np.repeat(owners[replaced], sizes[replaced]), None, len(indices))
            firsts = uniform.starts + self._draws_per_word * words.lengths
            draws = uniform.values[spread(firsts, counts)]
            source[hidden[np.repeat(replaced, sizes)]] = self._ladder.searchsorted(draws, "right")
        tensors = {"src_tokens": source, "target": target}
        return Examples([{n: Ragged(x, text.lengths) for n, x in tensors.items()}], text.lengths)

    def _masked_words(self, words: Ragged, starts: Ragged, runs: Sequence[Any]) -> np.ndarray:
        lengths = np.full(len(starts.values), self._stock.mask_multiple_length)
        if self._stock.mask_stdev > 0:
            lengths = np.concatenate(runs).round().clip(0).astype(np.int64)
        firsts = starts.values + np.repeat(words.starts, starts.lengths)
        lengths = np.minimum(lengths, np.repeat(words.ends, starts.lengths) - firsts)
        marks = np.zeros(len(words.values), bool)
        marks[spread(firsts, lengths)] = True
        return np.flatnonzero(marks)

    def _fates(
        self, uniform: np.ndarray, places: np.ndarray, words: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which masked words stay as they are, and which become random tokens."""
        keep, either = self._stock.leave_unmasked_prob, self._stock.random_token_prob
        either += keep
        spared = uniform[places] < either
        if self._draws_per_word == 2:
            kept = spared & (uniform[places + words] < keep / either)
        else:
            kept = spared & (keep > 0)
        return kept, spared & ~kept
