"""The stock task, with each epoch's sample that of a run that was never stopped.

Stock's depends on the epochs that the process has been through, so it changes on a restart.
"""

import copy
import functools
import io
import logging
from pathlib import Path
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import SampledMultiDataset, SampledMultiEpochDataset
from fairseq.data.multilingual import multilingual_data_manager
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.multilingual.source import PairSource, Pool
from fairseq_tpu.files.text_files import read_lines
from fairseq_tpu.patches import replaced

logger = logging.getLogger(__name__)


def _open_text(path: str, *unused: Any, **also_unused: Any) -> io.StringIO:
    return io.StringIO("\n".join(read_lines(Path(path), lone_returns=True)))


class TpuMultiSimpleEpochTask(TranslationMultiSimpleEpochTask):
    valid_step = FairseqTask.valid_step  # Stock's only calls this, and would pass for a hook.
    serves_subclasses = True

    @classmethod
    def setup_task(cls, args: Any, **kwargs: Any) -> Any:
        try:
            with replaced(multilingual_data_manager, "open", _open_text):
                return super().setup_task(args, **kwargs)
        except ValueError as error:
            raise UsageError(f"--lang-pairs, --langs or --lang-dict: {error}") from None

    def check_dicts(self, dicts: Any, source_langs: Any, target_langs: Any) -> None:
        try:
            super().check_dicts(dicts, source_langs, target_langs)
        except AssertionError:
            raise UsageError(
                f"the dict.LANG.txt files of {self.args.data} differ, and this task needs one "
                "dictionary for each side; use `fairseq-tpu prepare pairs`"
            ) from None

    def _check_pairs(self, split: str) -> None:
        manager = self.data_manager
        paths, pairs = manager.get_data_paths_and_lang_pairs(split)
        found = manager.get_split_num_data_shards(split)
        for kind, path in paths.items():
            for pair in pairs.get(kind, ()):
                if "-" in pair and f"{kind}:{pair}" not in found:
                    raise UsageError(f"{path} has no files {split}.{pair}.*; see --lang-pairs")

    def _check_weights(self, split: str) -> None:
        path, weights = self.args.sampling_weights_from_file, self.args.sampling_weights
        if path:
            weights = multilingual_data_manager.load_sampling_weights(path)
        for key in self.data_manager.get_split_num_data_shards(split) if weights else ():
            if not weights.get(key, -1) >= 0:
                raise UsageError(f"{path or '--sampling-weights'} needs a weight for {key!r}")

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        self._check_pairs(split)
        load = functools.partial(super().load_dataset, split, combine=combine, **kwargs)
        if not (self.training and split == getattr(self.args, "train_subset", None)):
            self.datasets.pop(split, None)
            load(epoch=epoch)
            return
        with replaced(multilingual_data_manager, "open", _open_text):
            self._check_weights(split)
            self._move_to(split, epoch, load)

    def _move_to(self, split: str, epoch: int, load: Any) -> None:
        manager, data = self.data_manager, self.datasets.get(split)
        if data is None or data._cur_epoch >= epoch:
            self.datasets.pop(split, None)
            manager._training_data_sizes.clear()
            load(epoch=1)
            data = self.datasets[split]
            self._repeats = data.virtual_size_per_dataset * (len(data) / data.virtual_size)
        else:
            manager._training_data_sizes = copy.deepcopy(data.sizes_seen)
        for step in self._steps(split, data, epoch):
            if self.has_sharded_data(split):
                load(epoch=step)
            self.datasets[split].set_epoch(step)
        self.datasets[split].sizes_seen = copy.deepcopy(manager._training_data_sizes)

    def _steps(self, split: str, data: Any, epoch: int) -> list[int]:
        """The epochs after that of `data` which leave a mark on the sample of `epoch`."""
        between = range(data._cur_epoch + 1, epoch + 1)
        virtual = isinstance(data, SampledMultiEpochDataset)
        if not self.has_sharded_data(split):
            first_of_pass = epoch - (epoch - 1) % data.num_virtual_epochs if virtual else epoch
            return [step for step in between if step in (first_of_pass, epoch)]
        # The languages' shares are estimated from the shards that have been seen.
        return [step for step in between if virtual or step <= self._shards(split) or step == epoch]

    def _shards(self, split: str) -> int:
        paths, _ = self.data_manager.get_data_paths_and_lang_pairs(split)
        return max(len(utils.split_paths(folders)) for folders in paths.values())

    @functools.cached_property
    def _pool(self) -> Pool:
        split, pool = self.args.train_subset, Pool()
        shards = self._shards(split)
        for shard in range(1, shards + 1):
            parts = self.datasets[split].datasets
            if shards > 1:
                named, _ = self.data_manager.load_split_datasets(split, True, shard, combine=True)
                parts = [part for _, part in named]
            for part, repeats in zip(parts, self._repeats, strict=True):
                pool.add(np.asarray(part.sizes), repeats / shards)
        return pool

    def batch_source(self, dataset: Any, model: Any, training: bool) -> PairSource:
        if self.args.dataset_impl == "cached":
            raise UsageError("this task cannot read --dataset-impl cached; use lazy or mmap")
        sampled = training and isinstance(dataset, SampledMultiDataset)
        return PairSource(dataset, self.target_dictionary, self._pool if sampled else None)
