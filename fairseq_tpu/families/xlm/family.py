"""`--task cross_lingual_lm`. Its criterion runs as it is written."""

from typing import Any

import numpy as np
from fairseq.data import data_utils
from fairseq.data.multi_corpus_sampled_dataset import MultiCorpusSampledDataset
from fairseq.tasks.cross_lingual_lm import CrossLingualLMTask

from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.errors import UsageError
from fairseq_tpu.family import Family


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


class _LanguageSource(TokenSource):
    packable = False
    length_flags = "--tokens-per-sample"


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

    def batch_source(self, dataset: Any, model: Any, training: bool) -> TokenSource:
        if dataset.supports_prefetch:
            dataset.prefetch(range(len(dataset)))
        with data_utils.numpy_seed(0):
            return _LanguageSource(dataset, self.dictionary)


FAMILY = Family("xlm", tasks={"cross_lingual_lm": TpuCrossLingualLMTask})
