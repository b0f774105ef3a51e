"""Batches of tokens: translation, language models, and any task whose batches look like theirs."""

from typing import Any

import numpy as np
from fairseq.data import LanguagePairDataset, MonolingualDataset, RoundRobinZipDatasets
from fairseq.tasks import FairseqTask

from fairseq_tpu.batching.deal import Batch
from fairseq_tpu.batching.padding import Packer, pad_to
from fairseq_tpu.batching.shapes import Shape, round_up
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.tasks.source import Arrays, Sample, Source

_SIDES = ("source", "target")


class TokenSource(Source):
    packable = True

    def __init__(self, dataset: Any, dictionary: Any) -> None:
        super().__init__(dataset)
        self.pad_index, self._eos = dictionary.pad(), dictionary.eos()
        sample = dataset.collater([dataset[0]])
        self._check_form(sample)
        self._has_lengths = "src_lengths" in sample["net_input"]
        self._aligned: list[tuple[str, ...]] = [("src_tokens", "target")]
        """Per field, the tensors whose columns go together. The first shows where padding is."""
        if "prev_output_tokens" in sample["net_input"]:
            self._aligned = [("src_tokens",), ("target", "prev_output_tokens")]
        self.fields = len(self._aligned)

    def _check_form(self, sample: Any) -> None:
        inputs = sample.get("net_input") if isinstance(sample, dict) else None
        if not isinstance(inputs, dict) or "src_tokens" not in inputs or "ntokens" not in sample:
            problem = "lack `net_input.src_tokens` or `ntokens`"
        elif extra := set(inputs) - {"src_tokens", "src_lengths", "prev_output_tokens"}:
            problem = f"hold {', '.join(sorted(extra))}, which we do not know how to pad"
        elif inputs["src_tokens"].dim() != 2 or inputs["src_tokens"].is_floating_point():
            problem = "have a source that is not made of tokens"
        elif getattr(sample.get("target"), "shape", None) != (
            inputs["prev_output_tokens" if "prev_output_tokens" in inputs else "src_tokens"].shape
        ):
            problem = "do not have one target for each position"
        else:
            return
        raise UnsupportedError(f"the batches of {type(self.dataset).__name__} {problem}")

    def lengths(self, max_positions: Any) -> np.ndarray:
        data = self.dataset
        if isinstance(data, LanguagePairDataset):
            bos, eos = int(data.append_bos), int(data.append_eos_to_target)
            columns = [np.int32(data.src_sizes) + bos, np.int32(data.tgt_sizes) + bos + eos]
            return np.stack(columns, axis=1)
        if isinstance(data, MonolingualDataset):
            return data.sizes.astype(np.int32)[:, None] + int(data.add_bos_token)
        sizes = getattr(data, "sizes", None)
        if isinstance(sizes, list) and len(sizes) == 1:
            sizes = sizes[0]
        if not isinstance(sizes, np.ndarray):
            sizes = np.array([data.size(index) for index in range(len(data))])
        sizes = sizes.astype(np.int32).reshape(len(data), -1)
        if sizes.shape[1] == self.fields:
            return sizes
        return sizes.max(axis=1, keepdims=True).repeat(self.fields, axis=1)

    def ceilings(self, max_positions: Any) -> tuple[int, ...] | None:
        """fairseq pads to `--required-seq-len-multiple` even beyond the model's positions."""
        ceilings, data = super().ceilings(max_positions), self.dataset
        while not hasattr(data, "pad_to_multiple") and hasattr(data, "dataset"):
            data = data.dataset
        multiple = getattr(data, "pad_to_multiple", 1)
        return ceilings and tuple(round_up(ceiling, multiple) for ceiling in ceilings)

    def items(self, batch: Batch) -> list[dict[str, Any]]:
        return [self.dataset[index] for index in batch.examples.tolist()]

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        return self.join(self.items(batch), batch)

    def join(self, items: list[dict[str, Any]], batch: Batch) -> Sample:
        if batch.rows is None:
            return self.dataset.collater(items)
        # Collaters sort by length, and ids repeat where examples are resampled.
        sample = self.dataset.collater([{**item, "id": n} for n, item in enumerate(items)])
        sample["packing_order"] = np.argsort(sample["id"].numpy())
        sample["id"] = sample["id"].new_tensor(batch.examples[sample["id"].numpy()])
        return sample

    def widths(self, sample: Sample) -> tuple[int, ...]:
        return (sample["net_input"]["src_tokens"].size(1), sample["target"].size(1))[: self.fields]

    def _field(self, sample: Sample | None, batch: Batch, field: int) -> Arrays:
        names = self._aligned[field]
        if sample is None:
            return {name: np.zeros((0, 0), np.int64) for name in names}
        tensors = {**sample["net_input"], "target": sample["target"]}
        order = sample.get("packing_order", slice(len(batch.examples)))
        return {name: tensors[name].numpy().astype(np.int64)[order] for name in names}

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        arrays: Arrays = {}
        for field, length in enumerate(shape.lengths):
            tokens, size = self._field(sample, batch, field), (shape.rows, length)
            real = next(iter(tokens.values())) != self.pad_index
            if batch.rows is not None:
                packer = Packer(real, batch.rows, size)
                arrays |= {name: packer.tokens(x, self.pad_index) for name, x in tokens.items()}
                arrays[f"{_SIDES[field]}_segments"] = packer.segments().astype(np.int32)
                arrays[f"{_SIDES[field]}_positions"] = packer.positions().astype(np.int32)
                continue
            if real[:, length:].any():
                raise UnsupportedError(
                    f"a batch of {type(self.dataset).__name__} is {real.shape[1]} tokens long, but "
                    f"size() promised at most {length}; make size() an upper bound"
                )
            for name, values in tokens.items():
                arrays[name] = pad_to(values[:, :length], size, self.pad_index)
                if name != "target":
                    # A filler row gets one token, since attention over nothing is NaN in stock
                    # code.
                    arrays[name][len(values) :, 0] = self._eos
        if self._has_lengths:
            arrays["src_lengths"] = (arrays["src_tokens"] != self.pad_index).sum(axis=1)
        return [arrays]

    def count(self, sample: Sample, batch: Batch, shape: Shape) -> dict[str, int]:
        tensors = {**sample["net_input"], "target": sample["target"]}
        rows = len(batch.examples) if batch.rows is None else int(batch.rows[-1]) + 1
        return {
            "ntokens": int(sample["ntokens"]),
            "nsentences": len(sample["target"]),
            "real_slots": sum(
                np.count_nonzero(tensors[names[0]].numpy() != self.pad_index)
                for names in self._aligned
            ),
            "truncated": sample.get("truncated", 0),
            "used_slots": rows * sum(shape.lengths),
        }


def token_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    if type(task).get_batch_iterator is not FairseqTask.get_batch_iterator:
        raise UnsupportedError("it makes its batches in a get_batch_iterator of its own")
    if isinstance(dataset, RoundRobinZipDatasets):
        raise UnsupportedError("each of its batches is made of several")
    if getattr(dataset, "supports_prefetch", False):
        dataset.prefetch(range(len(dataset)))
    try:
        return TokenSource(dataset, task.target_dictionary)
    except UsageError:
        raise
    except Exception as error:  # Nothing obliges a data set to answer what we ask of it.
        raise UnsupportedError(
            f"its {type(dataset).__name__} is not one of plain tokens ({error!r})"
        ) from None
