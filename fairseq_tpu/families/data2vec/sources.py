"""Batches for data2vec, and its teacher where one process stands for several GPUs."""

import contextlib
import copy
import filecmp
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import fairseq
import torch.distributed as distributed
from fairseq.models import MODEL_REGISTRY

from fairseq_tpu.data.sources.source import Sample, Source
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.families.speech.backbone import Backbone
from fairseq_tpu.families.speech.sources import ClipSource
from fairseq_tpu.family import acts_as
from fairseq_tpu.patches import replaced

NAME = "data2vec_audio"
_RELEASED = Path(fairseq.__file__).parent / f"examples/data2vec/models/{NAME}.py"


class Data2vec(Backbone):
    fewest_spans = 1

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if not filecmp.cmp(path := inspect.getfile(MODEL_REGISTRY[NAME]), _RELEASED, shallow=False):
            raise UnsupportedError(f"we know the {NAME} of {_RELEASED}, and {path} differs from it")

    @classmethod
    def describes(cls, model: Any) -> bool:
        return acts_as(model, MODEL_REGISTRY.get(NAME))

    def pretraining_source(self, task: Any, dataset: Any, training: bool) -> Source:
        # With one positional convolution, fairseq cannot copy the encoder to make a teacher.
        if self.model.mask_prob <= 0 or self.model.cfg.pos_conv_depth < 2:
            raise UsageError(
                "data2vec needs --mask-prob above 0 and --pos-conv-depth above 1, on a GPU too"
            )
        processes = distributed.get_world_size() if distributed.is_initialized() else 1
        if training and getattr(task, "replicas", 1) > processes:
            return _EmulatingSource(dataset, self, task)
        return ClipSource(dataset, dataset, self)


class _EmulatingSource(ClipSource):
    """A GPU moves its teacher before each of its own batches, and not before the others'.

    The model keeps the teacher of the first replica, and each further one borrows a copy.
    """

    def __init__(self, dataset: Any, backbone: Backbone, task: Any) -> None:
        super().__init__(dataset, dataset, backbone)
        self._task = task
        self._update = self._first = self._last = -1
        self._at_start: Any = None
        self._borrowed: Any = None

    def _set_num_updates(self, stock: Callable[[int], None], update: int) -> None:
        model, replica = self.backbone.model, getattr(self._task, "replica", 0)
        if update != self._update:
            self._update, self._first, self._at_start = update, replica, copy.deepcopy(model.ema)
        if replica != self._first:
            model.ema = self._borrowed if replica == self._last else copy.deepcopy(self._at_start)
        self._last = replica
        stock(update)

    @contextlib.contextmanager
    def for_stock_model(self, sample: Sample) -> Iterator[Sample]:
        model = self.backbone.model
        teacher, tell = model.ema, partial(self._set_num_updates, model.set_num_updates)
        # A function, since a teacher may be a deep copy of the model, and of what that holds.
        with replaced(model, "set_num_updates", lambda update: tell(update)):
            try:
                with super().for_stock_model(sample) as plain:
                    yield plain
            finally:
                if self._last != self._first:
                    self._borrowed, model.ema = model.ema, teacher
