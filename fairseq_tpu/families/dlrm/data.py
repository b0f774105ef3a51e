"""DLRM's rows, made or read a batch at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset

from fairseq_tpu.data.batching.padding import pad_to
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.sources.source import Arrays, Sample, Source
from fairseq_tpu.errors import UsageError


@dataclass(frozen=True)
class RandomRows:
    table_sizes: list[int]
    dense_width: int
    bag: int
    fixed: bool
    round_targets: bool = False

    def draw(self, random: Any, rows: int) -> Arrays:
        """With fixed bags, these are DLRM's own draws in its own order."""
        dense = random.random((rows, self.dense_width)).astype(np.float32)
        tables = np.array(self.table_sizes)[:, None]
        sizes = np.full((len(tables), rows), self.bag)
        if not self.fixed:
            most = np.minimum(tables, self.bag)
            sizes = np.rint(np.maximum(1, random.random(sizes.shape) * most))
        indices = np.empty((rows, len(tables), self.bag), np.int32)
        for number, size in enumerate(self.table_sizes):
            places = random.random((rows, self.bag))
            indices[:, number] = np.rint(np.multiply(places, size - 1, out=places), out=places)
        target = random.random(rows).astype(np.float32)
        return {
            "dense": dense,
            "indices": indices,
            "bag_sizes": sizes.T.astype(np.int32, order="C"),
            "target": target.round() if self.round_targets else target,
        }


def record_type(dense_width: int, tables: int, bag: int) -> np.dtype:
    """One row of a prepared `rows.bin`."""
    return np.dtype(
        [("target", "<f4"), ("dense", "<f4", (dense_width,)), ("indices", "<i4", (tables, bag))]
    )


class _Rows(FairseqDataset):
    shuffled = True

    def arrays(self, examples: np.ndarray) -> Arrays:
        raise NotImplementedError

    def __getitem__(self, index: int) -> int:
        return index

    def collater(self, samples: Any) -> Sample:
        examples = np.asarray(samples, np.int64)
        if not len(examples):
            return {}
        inputs = {name: torch.from_numpy(values) for name, values in self.arrays(examples).items()}
        target = inputs.pop("target")
        return {"id": torch.from_numpy(examples), "target": target, "net_input": inputs}

    def size(self, index: int) -> int:
        return 1

    num_tokens = size

    def num_tokens_vec(self, indices: np.ndarray) -> np.ndarray:
        return np.ones(len(indices), np.int64)

    def filter_indices_by_size(
        self, indices: np.ndarray, max_sizes: Any
    ) -> tuple[np.ndarray, list[int]]:
        return indices, []


class RandomData(_Rows):
    shuffled = False

    def __init__(self, rows: RandomRows, count: int, seed: tuple[int, int]) -> None:
        self._rows, self._count, self._seed = rows, count, seed

    def __len__(self) -> int:
        return self._count

    def arrays(self, examples: np.ndarray) -> Arrays:
        random = np.random.default_rng([*self._seed, int(examples[0])])
        return self._rows.draw(random, len(examples))


class PreparedData(_Rows):
    def __init__(
        self, folder: Path, description: dict[str, Any], split: str, in_order_until: float = np.inf
    ) -> None:
        """After the epoch `in_order_until`, each mixes the rows anew."""
        self._in_order_until, self._epoch = in_order_until, 1
        splits = description["splits"]
        if split not in splits:
            raise UsageError(f"{folder} has no split {split!r}, only {', '.join(splits)}")
        path, self._bag = folder / "rows.bin", description["bag"]
        record = record_type(description["dense_width"], len(description["table_sizes"]), self._bag)
        expected = record.itemsize * max(end for _, end in splits.values())
        if (size := path.stat().st_size) != expected:
            raise UsageError(f"{path} has {size} bytes, not {expected}; copy it again")
        self._records = np.memmap(path, record, "r")[slice(*splits[split])]

    def __len__(self) -> int:
        return len(self._records)

    @property
    def can_reuse_epoch_itr_across_epochs(self) -> bool:
        return self._in_order_until == np.inf

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def ordered_indices(self) -> np.ndarray:
        if self._epoch <= self._in_order_until:
            return super().ordered_indices()
        return np.random.default_rng([np.random.randint(2**31), self._epoch]).permutation(len(self))

    def arrays(self, examples: np.ndarray) -> Arrays:
        records = self._records[examples]
        names = ("dense", "indices", "target")
        arrays = {name: np.array(records[name], order="C") for name in names}
        return {**arrays, "bag_sizes": np.full(arrays["indices"].shape[:2], self._bag, np.int32)}


class RowSource(Source):
    alike = True  # Random rows are drawn for each batch, and none gains from another place.

    def __init__(self, dataset: _Rows) -> None:
        super().__init__(dataset)
        self.shuffled = dataset.shuffled

    def lengths(self, max_positions: Any) -> np.ndarray:
        return np.ones((len(self.dataset), 1), np.int32)

    def ceilings(self, max_positions: Any) -> tuple[int, ...]:
        return (1,)

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        return self.dataset.collater(batch.examples)

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        collated = sample or self.dataset.collater([0])
        tensors = {**collated["net_input"], "target": collated["target"]}
        arrays = {name: tensor.numpy()[: len(batch.examples)] for name, tensor in tensors.items()}
        return [{name: pad_to(x, (shape.rows, *x.shape[1:]), 0) for name, x in arrays.items()}]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        rows = len(batch.examples)
        return {"ntokens": rows, "nsentences": rows, "real_slots": rows, "used_slots": rows}
