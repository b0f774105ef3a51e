"""fairseq's benchmark tasks, whose data sets give a full batch however few rows are asked for."""

from typing import Any

import numpy as np
import torch
from fairseq.benchmark.dummy_lm import DummyLMTask
from fairseq.benchmark.dummy_masked_lm import DummyMaskedLMTask
from fairseq.benchmark.dummy_mt import DummyMTTask
from fairseq.data import FairseqDataset

from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.families.masked_lm.tasks import MaskedSource
from fairseq_tpu.family import Family


class RepeatedRow(FairseqDataset):
    def __init__(self, stock: Any) -> None:
        self._batch, self._size = stock.batch, stock.item_size
        lengths = [stock.batch["net_input"]["src_tokens"].size(1), stock.batch["target"].size(1)]
        self.sizes = np.tile(lengths, (len(stock), 1))
        if "prev_output_tokens" not in stock.batch["net_input"]:
            self.sizes = self.sizes[:, 0]

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"id": index}

    def collater(self, samples: list[dict[str, int]]) -> Sample:
        batch, first_row = self._batch, torch.zeros(len(samples), dtype=torch.long)
        return {
            "id": torch.tensor([sample["id"] for sample in samples]),
            "net_input": {name: rows[first_row] for name, rows in batch["net_input"].items()},
            "target": batch["target"][first_row],
            "nsentences": len(samples),
            "ntokens": batch["ntokens"] // batch["nsentences"] * len(samples),
        }

    def size(self, index: int) -> int:
        return self._size

    num_tokens = size


class _RowByRow:
    datasets: dict[str, Any]

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)  # type: ignore[misc]
        self.datasets[split] = RepeatedRow(self.datasets[split])


class TpuDummyLMTask(_RowByRow, DummyLMTask):
    pass


class TpuDummyMTTask(_RowByRow, DummyMTTask):
    pass


class TpuDummyMaskedLMTask(_RowByRow, DummyMaskedLMTask):
    def batch_source(self, dataset: Any, model: Any, training: bool) -> MaskedSource:
        share = (self.dummy_tgt != self.dictionary.pad()).double().mean().item()
        return MaskedSource(dataset, self.dictionary, share, run=0)


FAMILY = Family(
    "synthetic",
    tasks={
        "dummy_lm": TpuDummyLMTask,
        "dummy_masked_lm": TpuDummyMaskedLMTask,
        "dummy_mt": TpuDummyMTTask,
    },
)
