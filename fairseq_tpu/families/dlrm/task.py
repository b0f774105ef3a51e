"""`--task dlrm`."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass
from fairseq.tasks import FairseqTask, register_task
from omegaconf import II

from fairseq_tpu.config.options import flag_name
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.dlrm.data import PreparedData, RandomData, RandomRows, RowSource
from fairseq_tpu.families.dlrm.model import described, sizes_in
from fairseq_tpu.files.prepared_folder import read_description

GENERATIONS: Any = ChoiceEnum(["random", "dataset"])
_VALID_BATCHES = 16
_FOR_RANDOM_DATA = (
    "num_batches",
    "num_indices_per_lookup",
    "num_indices_per_lookup_fixed",
    "round_targets",
)


@dataclass
class DlrmTaskConfig(FairseqDataclass):
    data_generation: GENERATIONS = described("random", "make up the rows, or read --data-dir")
    data_dir: Optional[str] = described(None, "a folder from `fairseq-tpu prepare criteo`")
    num_batches: int = described(1000, "steps in an epoch of random data")
    num_indices_per_lookup: int = described(10, "the most indices in a random bag")
    num_indices_per_lookup_fixed: bool = described(False, "give every random bag that many")
    round_targets: bool = described(False, "round random targets to 0 and 1")
    arch_embedding_size: Optional[str] = II("model.arch_embedding_size")
    arch_mlp_bot: str = II("model.arch_mlp_bot")
    numpy_rand_seed: Optional[int] = II("model.numpy_rand_seed")
    seed: int = II("common.seed")
    batch_size: Optional[int] = II("dataset.batch_size")
    train_subset: str = II("dataset.train_subset")
    curriculum: int = II("dataset.curriculum")


@register_task("dlrm", dataclass=DlrmTaskConfig)
class DlrmTask(FairseqTask):
    replicas = 1
    source_dictionary = target_dictionary = None

    def __init__(self, cfg: DlrmTaskConfig) -> None:
        super().__init__(cfg)
        self.seed = (cfg.seed if cfg.numpy_rand_seed is None else cfg.numpy_rand_seed) % 2**32
        self._dense_width = sizes_in(cfg.arch_mlp_bot, "--arch-mlp-bot")[0]
        if (str(cfg.data_generation) == "dataset") != (cfg.data_dir is not None):
            raise UsageError("--data-generation dataset and --data-dir FOLDER go together")
        if cfg.data_dir is None:
            self.table_sizes = sizes_in(cfg.arch_embedding_size, "--arch-embedding-size")
            if not cfg.batch_size or min(cfg.num_batches, cfg.num_indices_per_lookup) < 1:
                raise UsageError(
                    "random data needs --batch-size, --num-batches and "
                    "--num-indices-per-lookup above 0"
                )
            return
        for name in _FOR_RANDOM_DATA:
            if getattr(cfg, name) != getattr(DlrmTaskConfig, name):
                raise UsageError(
                    f"{flag_name(name)} is for random data; drop it, or see --max-update"
                )
        self._description = read_description(Path(cfg.data_dir), "criteo")
        self.table_sizes = self._description["table_sizes"]
        if cfg.arch_embedding_size not in (None, "-".join(map(str, self.table_sizes))):
            raise UsageError(
                f"{cfg.data_dir} sets the tables' sizes itself; drop --arch-embedding-size"
            )
        if self._dense_width != (width := self._description["dense_width"]):
            raise UsageError(
                f"{cfg.data_dir} has {width} dense features, so "
                f"--arch-mlp-bot must begin with {width}"
            )

    def load_dataset(self, split: str, **kwargs: Any) -> None:
        cfg = self.cfg
        if cfg.data_dir is not None:
            folder = Path(cfg.data_dir)
            in_order_until = cfg.curriculum if split == cfg.train_subset else math.inf
            self.datasets[split] = PreparedData(folder, self._description, split, in_order_until)
            return
        bag, fixed = cfg.num_indices_per_lookup, cfg.num_indices_per_lookup_fixed
        rows = RandomRows(self.table_sizes, self._dense_width, bag, fixed, cfg.round_targets)
        batches = cfg.num_batches * self.replicas if split == cfg.train_subset else _VALID_BATCHES
        seed = (self.seed, zlib.crc32(split.encode()))
        self.datasets[split] = RandomData(rows, batches * cfg.batch_size, seed)

    def batch_source(self, dataset: Any, model: Any, training: bool) -> RowSource:
        return RowSource(dataset)
