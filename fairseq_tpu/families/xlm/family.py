"""`--task cross_lingual_lm` with `--criterion legacy_masked_lm_loss`."""

import math
from typing import Any

import numpy as np
from fairseq.data import data_utils
from fairseq.data.multi_corpus_sampled_dataset import MultiCorpusSampledDataset
from fairseq.tasks.cross_lingual_lm import CrossLingualLMTask
from torch import Tensor

from fairseq_tpu.batching.shapes import Shape, round_up
from fairseq_tpu.batching.steps import Batch
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.families.masked_lm.objective import MaskedLm
from fairseq_tpu.families.masked_lm.tasks import MaskedSource
from fairseq_tpu.family import Family
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.tasks.source import Arrays, Sample


class _Languages(MultiCorpusSampledDataset):
    """An example is a block of each language, and a batch draws which language it takes."""

    def __init__(self, datasets: Any, seed: int) -> None:
        super().__init__(datasets)
        with data_utils.numpy_seed(seed):
            self.ordered_indices()
        in_order = (datasets[name].sizes[order] for name, order in self._ordered_indices.items())
        self.sizes = np.max([np.resize(sizes, len(self)) for sizes in in_order], axis=0)

    def collater(self, samples: list[Any]) -> Sample:
        sample = super().collater(samples)
        if sample:
            inputs, pad = sample["net_input"], next(iter(self.datasets.values())).pad_idx
            # Stock pads these with the pad's number, for which there may be no segment.
            inputs["segment_labels"][inputs["src_tokens"] == pad] = 0
            sample["target"] = sample["lm_target"]
        return sample


class _LanguageSource(MaskedSource):
    packable = False
    length_flags = "--tokens-per-sample"

    def capacity(self, shape: Shape) -> int:
        """The number of masks follows from the length, so no batch overflows."""
        return min(shape.slots, round_up(shape.rows * math.ceil(shape.lengths[0] * self._share), 8))

    def collate(self, batch: Batch, shape: Shape, seed: tuple[int, ...]) -> Sample:
        with data_utils.numpy_seed(*seed, 0):
            return super().collate(batch, shape, seed)

    def pad(self, sample: Sample | None, batch: Batch, shape: Shape) -> list[Arrays]:
        """Padding and filler get the first segment, which every model has."""
        turns = super().pad(sample, batch, shape)
        for own in turns:
            real = (np.arange(shape.rows) < len(batch.examples))[:, None]
            own["net_input.segment_labels"] *= real & (own["src_tokens"] != self.pad_index)
        return turns


class TpuCrossLingualLMTask(CrossLingualLMTask):
    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        # There is one folder, but stock would look for a second when it resumes in epoch 2.
        super().load_dataset(split, 1, combine, **kwargs)
        self.datasets[split] = _Languages(self.datasets[split].datasets, self.seed)

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        if 0 < (segments := getattr(args, "num_segment", 0)) < len(self.langs2id):
            raise UsageError(
                f"--num-segment is {segments}; each of the {len(self.langs2id)} "
                "--monolingual-langs needs a segment"
            )
        return super().build_model(args, from_checkpoint)

    def batch_source(self, dataset: Any, model: Any, training: bool) -> MaskedSource:
        if dataset.supports_prefetch:
            dataset.prefetch(range(len(dataset)))
        share = max(language.masking_ratio for language in dataset.datasets.values())
        with data_utils.numpy_seed(0):
            return _LanguageSource(dataset, self.dictionary, share)


class MeanMaskedLm(MaskedLm):
    statistics = (*MaskedLm.statistics, "lm_loss")
    sums_rows = False

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if not (criterion.masked_lm_only and isinstance(criterion.task, TpuCrossLingualLMTask)):
            raise UnsupportedError("it runs with --task cross_lingual_lm and --masked-lm-only")

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = super().__call__(model, batch)
        total, masked = scores["loss"], scores["sample_size"]
        mean = total / masked.float().clamp(min=1)
        return {"loss": mean, "lm_loss": total, "ntokens": masked, "sample_size": batch["real"]}


FAMILY = Family(
    "xlm",
    tasks={"cross_lingual_lm": TpuCrossLingualLMTask},
    objectives={"legacy_masked_lm_loss": MeanMaskedLm},
)
