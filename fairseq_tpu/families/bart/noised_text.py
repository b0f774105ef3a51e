"""Blocks of text in one or more languages, noised as a function of (seed, epoch, index)."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from fairseq import data
from fairseq.data import data_utils, denoising_dataset
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_tpu.data.batching.ragged import Ragged
from fairseq_tpu.data.batching.shapes import LengthHistogram, Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.bulk import BulkReader, Examples
from fairseq_tpu.data.sources.mapped import is_plain
from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.families.bart.text_noise import Noise


@dataclass(frozen=True)
class Language:
    number: int
    blocks: Any
    """fairseq's TokenBlockDataset."""
    end: int
    """The token that closes each sample: the language's tag, or `</s>`."""
    starts_word: np.ndarray | None

    def block(self, index: int) -> np.ndarray:
        """What `blocks[index]` is, as one slice of the file where we can."""
        text = self.blocks.dataset
        stripped = type(text) is data.StripTokenDataset
        file = text.dataset if stripped else text
        if type(file) is not MMapIndexedDataset:
            return self.blocks[index].numpy()
        first, offset, last = self.blocks.block_to_dataset_index[index].tolist()
        start, end = self.blocks.slice_indices[index].tolist()
        count = int(file.sizes[first : last + 1].sum())
        tokens = np.frombuffer(
            file._bin_buffer, file._index.dtype, count, file._index._pointers[first]
        )
        if stripped:
            tokens = tokens[tokens != text.id_to_strip]
        return tokens[offset : offset + end - start]


@dataclass(frozen=True)
class Format:
    dictionary: Any
    noise: Noise
    seed: int
    no_bos: bool = False
    no_input_eos: bool = False


class NoisedText(data.FairseqDataset):
    def __init__(
        self,
        languages: Sequence[Language],
        form: Format,
        training: bool,
        ratios: np.ndarray | None = None,
        shuffled_in: int | None = None,
    ) -> None:
        """`ratios` says how many times its own size each language contributes to an epoch.

        fairseq's multilingual task orders the examples once, in the epoch `shuffled_in`.
        """
        self.languages, self.form, self._training, self._ratios = languages, form, training, ratios
        self._shuffled_in = shuffled_in
        self._epoch, self._custom_sample = -1, False
        self.set_epoch(1)

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        return self._ratios is None

    def set_epoch(self, epoch: int) -> None:
        epoch = epoch if self._training else 0
        for language in self.languages:
            if hasattr(language.blocks.dataset, "epoch"):  # --shorten-method random_crop
                language.blocks.dataset.epoch = epoch
        if epoch != self._epoch and (self._epoch < 0 or self._ratios is not None):
            self._chosen, self.sizes = self._sample(epoch)
            self._offsets = np.cumsum([0, *map(len, self._chosen)])
        self._epoch = epoch

    def draw_sample(self, custom: bool) -> bool:
        """Custom batches are made from a sample of our own. Returns whether it has changed."""
        if self._ratios is None or custom == self._custom_sample:
            return False
        self._custom_sample = custom
        self._chosen, self.sizes = self._sample(self._epoch)
        return True

    def _sample(self, epoch: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Each language's blocks in that epoch, and their sizes."""
        chosen = [self._choose(place, epoch) for place in range(len(self.languages))]
        pairs = zip(self.all_sizes(), chosen, strict=True)
        return chosen, np.concatenate([sizes[blocks] for sizes, blocks in pairs])

    def _choose(self, place: int, epoch: int) -> np.ndarray:
        size, seed = len(self.languages[place].blocks), self.form.seed
        if self._ratios is None:
            return np.arange(size)
        ratio = self._ratios[place]
        if self._custom_sample:
            random = np.random.default_rng([seed % 2**63, epoch, place])
            return random.choice(size, int(np.ceil(size * ratio)), replace=ratio >= 1)
        stock = data.ResamplingDataset(range(size), None, ratio >= 1, ratio, seed=seed, epoch=epoch)
        return stock._cur_indices.array

    def all_sizes(self) -> list[np.ndarray]:
        """Per language, each target's size, whether or not it is in this epoch."""
        return [
            language.blocks.sizes.astype(np.int32) + 2 - self.form.no_bos
            for language in self.languages
        ]

    def expected_repeats(self) -> np.ndarray:
        ratios = np.ones(len(self.languages)) if self._ratios is None else self._ratios
        return np.repeat(ratios, [len(language.blocks) for language in self.languages])

    def __len__(self) -> int:
        return len(self.sizes)

    def _locate(self, index: int) -> tuple[int, int]:
        """The example's language, and its place in that language's sample."""
        place = int(self._offsets.searchsorted(index, "right")) - 1
        return place, int(index - self._offsets[place])

    def pair(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Source and target."""
        form, dictionary = self.form, self.form.dictionary
        place, within = self._locate(index)
        language = self.languages[place]
        block = language.block(self._chosen[place][within])
        target = np.empty(len(block) + 2, np.int64)
        target[0], target[1:-1], target[-1] = dictionary.bos(), block, language.end
        # Not by `index`, so that a sample has the same noise in `valid` and in `valid_<LANG>`.
        random = np.random.default_rng([form.seed % 2**63, self._epoch, language.number, within])
        source = form.noise.apply(target, language.starts_word, random)
        if form.no_bos:
            source, target = source[1:], target[1:]
        closing = -1 if language.end == dictionary.eos() else -2
        if form.no_input_eos and len(source) > 1 and source[closing] == dictionary.eos():
            source = np.delete(source, closing)
        return source, target

    def __getitem__(self, index: int) -> dict[str, Any]:
        (place, within), (source, target) = self._locate(index), map(torch.tensor, self.pair(index))
        return {"id": int(self._chosen[place][within]), "source": source, "target": target}

    def collater(self, samples: list[dict[str, Any]]) -> Sample:
        dictionary = self.form.dictionary
        sample = denoising_dataset.collate(samples, dictionary.pad(), dictionary.eos(), dictionary)
        return sample and {**sample, "nsentences": len(samples)}

    def size(self, index: int) -> int:
        return int(self.sizes[index])

    num_tokens = size

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return self.sizes[indices]

    def ordered_indices(self) -> np.ndarray:
        if (epoch := self._shuffled_in) is None:
            return np.argsort(self.sizes, kind="stable")
        with data_utils.numpy_seed(self.form.seed + epoch):
            shuffle = np.random.permutation(len(self))
        return np.lexsort([shuffle, self.sizes if epoch == self._epoch else self._sample(epoch)[1]])

    def filter_indices_by_size(
        self, indices: np.ndarray, max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        fits = self.sizes[indices] <= np.min(max_sizes)
        return indices[fits], indices[~fits].tolist()


class NoisedSource(TokenSource):
    keeps_lengths = False

    def _lengths_of(self, sizes: np.ndarray, max_positions: Any) -> np.ndarray:
        room = self.dataset.form.noise.room_for(sizes)
        if (ceilings := self.ceilings(max_positions)) is not None:
            room = np.minimum(room, ceilings[0])
        return np.stack([room, sizes], axis=1).astype(np.int32)

    def lengths(self, max_positions: Any) -> np.ndarray:
        self._lengths = self._lengths_of(self.dataset.sizes, max_positions)
        self._longest_source = (self.ceilings(max_positions) or (2**31 - 1,))[0]
        return self._lengths

    def histogram(self, lengths: np.ndarray, max_positions: Any) -> LengthHistogram:
        sizes = np.concatenate(self.dataset.all_sizes())
        usable = sizes <= np.min(max_positions)
        lengths = self._lengths_of(sizes[usable], max_positions)
        return LengthHistogram.of(lengths, self.dataset.expected_repeats()[usable])

    def width_multiple(self) -> None:
        """The noise decides a source's length."""

    def in_another_epoch(self) -> Any:
        """Random crops keep their epoch in a data set that a copy would share."""
        texts = [language.blocks.dataset for language in self.dataset.languages]
        crops = any(hasattr(text, "epoch") for text in texts)
        return None if crops else copy.copy(self.dataset)

    def _fitted(
        self, sources: list[np.ndarray], batch: Batch, shape: Shape
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each within its room, and which of them had to be cut for that."""
        sizes = np.array([len(source) for source in sources])
        room = np.full(len(sources), min(shape.lengths[0], self._longest_source))
        if batch.rows is not None:
            crowded = (np.bincount(batch.rows, sizes) > shape.lengths[0])[batch.rows]
            room[crowded] = self._lengths[batch.examples[crowded], 0]
        fitted = list(sources)
        for place in np.flatnonzero(sizes > room):
            fitted[place] = np.append(sources[place][: room[place] - 1], sources[place][-1])
        return fitted, sizes > room

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        items = self.items(batch)
        sources, cut = self._fitted([item["source"].numpy() for item in items], batch, shape)
        for item, source in zip(items, sources, strict=True):
            item["source"] = torch.from_numpy(source)
        return {**self.join(items, batch), "truncated": int(cut.sum())}

    def bulk_reader(self) -> BulkReader | None:
        return self._read if is_plain(self.dataset, NoisedText) else None

    def _read(self, batches: Sequence[Batch], shape: Shape) -> Examples:
        sources, targets, truncated = [], [], []
        for batch in (batch for batch in batches if len(batch.examples)):
            pairs = [self.dataset.pair(index) for index in batch.examples.tolist()]
            fitted, cut = self._fitted([source for source, _ in pairs], batch, shape)
            sources += fitted
            targets += [target for _, target in pairs]
            truncated.append(cut)
        source, target = Ragged.of(sources), Ragged.of(targets)
        before = target.shifted(None)
        fields = [{"src_tokens": source}, {"target": target, "prev_output_tokens": before}]
        return Examples(fields, target.lengths, source.lengths, truncated=np.concatenate(truncated))
