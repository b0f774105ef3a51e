"""Read the lengths of a job's data, and choose the shapes for batches of our own."""

import contextlib
import inspect
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from fairseq import utils
from fairseq.data import FairseqDataset, data_utils
from fairseq.data.iterators import EpochBatchIterator

from fairseq_tpu.config.job import lookup
from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.data.batching import shapes as shaping
from fairseq_tpu.data.batching.custom_batches import CustomBatching
from fairseq_tpu.data.batching.packing import packed_shapes
from fairseq_tpu.data.batching.shapes import LengthHistogram, Limits, Shape
from fairseq_tpu.data.batching.steps import NO_EXAMPLES, Batch
from fairseq_tpu.data.feeding import shards
from fairseq_tpu.data.sources.any_batch import AnySource
from fairseq_tpu.data.sources.source import Source
from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.family import source_for
from fairseq_tpu.user_code.foreign import is_foreign

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Survey:
    """One split in one epoch."""

    name: str
    source: Source
    lengths: np.ndarray
    examples: np.ndarray
    """Those that are not too long for the model."""
    max_positions: Any
    model_positions: Any = None
    """The limit on them without that of `--max-tokens`. None if no example is left out."""
    unusable: np.ndarray = field(default_factory=lambda: NO_EXAMPLES)
    """Those that fairseq would batch, and the model cannot take."""
    _taken: list[LengthHistogram] = field(default_factory=list, init=False, repr=False)

    def histogram(self) -> LengthHistogram:
        if not self._taken:
            whole = len(self.examples) == len(self.lengths)
            lengths = self.lengths if whole else self.lengths.take(self.examples, axis=0)
            self._taken.append(self.source.histogram(lengths, self.max_positions))
        return self._taken[0]

    def longest(self) -> int:
        return int(self.examples[self.lengths[self.examples].max(axis=1).argmax()])

    def examples_within(self, shape: Shape) -> np.ndarray:
        """The first that fit it, up to its rows."""
        for piece in shaping.pieces(len(self.examples)):
            examples = self.examples[piece]
            if len(found := examples[shaping.fits(self.lengths[examples], shape)]):
                return found[: shape.rows]
        return NO_EXAMPLES

    def roomy_shape(self, batch: Batch) -> Shape:
        """For a batch that will not be padded. Noise may lengthen its examples."""
        return Shape(len(batch), tuple((2 * self.lengths[batch.examples].max(axis=0)).tolist()))


class Surveyor:
    def __init__(
        self,
        cfg: Any,
        options: PluginConfig,
        task: Any,
        model: Any,
        replicas: int,
        whole_samples: bool = False,
    ) -> None:
        """`whole_samples` is for a criterion that runs as it is written."""
        self._whole_samples = whole_samples
        self.has_custom_batches = bool(options.pack or options.input_shapes)
        """Whether the training batches are our own."""
        self.cfg, self.options, self.task, self.model = cfg, options, task, model
        self.replicas = replicas
        self._own_iterator = is_foreign(inspect.unwrap(type(task).get_batch_iterator))
        self._surveys: dict[tuple[str, bool], Survey] = {}

    def survey(self, split: str, training: bool, epoch: int = 1) -> Survey:
        dataset = self.task.dataset(split)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if training:
            _draw_sample(dataset, custom=self.has_custom_batches)
        known = self._surveys.get((split, training))
        reusable = not training or (
            self.task.can_reuse_epoch_itr(dataset) and not self._own_iterator
        )
        if known is None or known.source.dataset is not dataset or not reusable:
            known = self.survey_of(split, dataset, training, epoch=epoch)
            self._surveys[split, training] = known
        return known

    def resampled(self, survey: Survey, custom: bool) -> Survey:
        """The same survey, unless the data set draws another sample for `custom` batches."""
        dataset = survey.source.dataset
        if _draw_sample(dataset, custom):
            survey = self._surveys[survey.name, True] = self.survey_of(survey.name, dataset, True)
        return survey

    @contextlib.contextmanager
    def sampled_like_stock(self, survey: Survey) -> Iterator[Survey]:
        dataset = survey.source.dataset
        if not _draw_sample(dataset, custom=False):
            yield survey
            return
        yield self.survey_of(survey.name, dataset, training=True)
        _draw_sample(dataset, custom=True)

    def survey_of(
        self, split: str, dataset: Any, training: bool, filtered: bool = False, epoch: int = 1
    ) -> Survey:
        data = self.cfg.dataset
        if len(dataset) == 0:
            raise UsageError(f"the split {split!r} of {lookup(self.cfg, 'task.data')} is empty")
        try:
            source = source_for(self.task, dataset, self.model, training)
        except UnsupportedError as error:
            name = lookup(self.cfg, "task._name")
            raise UnsupportedError(f"--task {name} cannot have static shapes: {error}") from None
        limits = [self.task.max_positions(), self.model.max_positions()]
        max_positions = utils.resolve_max_positions(*limits, data.max_tokens if training else None)
        if self._own_iterator:
            collater = self._own_collater(dataset, max_positions, epoch)
            if collater != getattr(dataset, "collater", None):
                source = AnySource(dataset, collater)
        elif type(source) is AnySource:  # Some data sets choose their examples only here.
            with data_utils.numpy_seed(self.cfg.common.seed):
                dataset.ordered_indices()
        source.whole_samples |= self._whole_samples
        examples = np.arange(len(dataset))
        if max_positions is not None and not filtered and isinstance(dataset, FairseqDataset):
            examples = self.task.filter_indices_by_size(examples, dataset, max_positions, True)
        lengths = source.lengths(max_positions)
        of_model = None if filtered else utils.resolve_max_positions(*limits)
        survey = Survey(split, source, lengths, examples, max_positions, of_model)
        usable = source.usable(np.asarray(examples, np.int64))
        if not len(usable):
            raise UsageError(
                f"every example of {split!r} is too short, or longer than {max_positions}; "
                f"see --max-tokens and {source.length_flags}"
            )
        if not training:
            self._check_nothing_is_lost(survey, data.skip_invalid_size_inputs_valid_test)
        unusable = np.setdiff1d(examples, usable) if len(usable) < len(examples) else NO_EXAMPLES
        return replace(survey, examples=usable, unusable=unusable)

    def _own_collater(self, dataset: Any, max_positions: Any, epoch: int) -> Any:
        data = self.cfg.dataset
        iterator = self.task.get_batch_iterator(
            dataset=dataset,
            max_tokens=data.max_tokens,
            max_sentences=data.batch_size,
            max_positions=max_positions,
            ignore_invalid_inputs=True,
            num_shards=self.replicas,
            seed=self.cfg.common.seed,
            epoch=epoch,
            disable_iterator_cache=True,
        )
        known = isinstance(iterator, EpochBatchIterator) and iterator.dataset is dataset
        if not (known and iterator.num_shards == self.replicas):
            code = inspect.unwrap(type(self.task).get_batch_iterator).__code__
            raise UnsupportedError(
                f"{code.co_filename}:{code.co_firstlineno} (`get_batch_iterator`) has to return an "
                "EpochBatchIterator, or a subclass, with the `dataset` and `num_shards` it is given"
            )
        return iterator.collate_fn

    def _check_nothing_is_lost(self, survey: Survey, may_skip: bool) -> None:
        source = survey.source
        if len(survey.examples) < len(survey.lengths) and not may_skip:
            first = int(np.setdiff1d(np.arange(len(survey.lengths)), survey.examples)[0])
            raise UsageError(
                f"{source.describe(first)} of {survey.name!r} has {survey.lengths[first].tolist()} "
                f"tokens, and the model takes {survey.max_positions}; skip such examples with "
                "--skip-invalid-size-inputs-valid-test"
            )
        longest, budget = survey.longest(), self.cfg.dataset.max_tokens_valid
        budget = budget if hasattr(source.dataset, "num_tokens") else None
        size = budget and min(source.dataset.num_tokens(longest), survey.lengths[longest].max())
        if budget and size > budget:
            raise UsageError(
                f"{source.describe(longest)} of {survey.name!r} is {size} long, more than a batch "
                f"may hold; set --max-tokens-valid to {size} or more"
            )

    def limits(self, survey: Survey, training: bool) -> Limits:
        data = self.cfg.dataset
        return Limits(
            data.max_tokens if training else data.max_tokens_valid,
            data.batch_size if training else data.batch_size_valid,
            data.required_batch_size_multiple,
            data.required_seq_len_multiple,
            survey.source.ceilings(survey.max_positions),
            survey.source.crops,
        )

    def training_histograms(self, survey: Survey, epoch: int = 1) -> list[LengthHistogram]:
        """One for each shard, since all share their shapes."""
        self._check_named_shapes(survey)
        folders = shards.folders_of(self.cfg, self.task, survey.name)
        histograms = [
            self._shard_histogram(survey, epoch, folders, n + 1) for n in range(len(folders))
        ]
        return histograms or [survey.histogram()]

    def _shard_histogram(
        self, survey: Survey, epoch: int, folders: list[str], shard: int
    ) -> LengthHistogram:
        split, plain = survey.name, shards.loads_plainly(self.task)

        def take() -> LengthHistogram:
            if plain and shard == (epoch - 1) % len(folders) + 1:
                return survey.histogram()
            logger.info("reading the lengths of shard %d of %d", shard, len(folders))
            loaded = dict(self.task.datasets)
            self.task.load_dataset(split, epoch=shard, combine=True)
            other = self.survey_of(split, self.task.dataset(split), training=True)
            self.task.datasets.update(loaded)
            self._check_named_shapes(other)
            return other.histogram()

        if not plain:
            return take()
        limits = [survey.max_positions, self.options.input_shapes]
        return shards.remembered_histogram(self.cfg, split, folders, shard, limits, take)

    def foresee(self, survey: Survey, epoch: int) -> Survey | None:
        """The training survey of a later epoch, if it can be had while this one is in use."""
        split, plain = survey.name, shards.loads_plainly(self.task)
        if self._own_iterator:
            return None
        if self.task.has_sharded_data(split):
            dataset = shards.load_aside(self.task, split, epoch) if plain else None
        elif self.task.can_reuse_epoch_itr(survey.source.dataset):
            return survey
        else:
            dataset = survey.source.in_another_epoch() if plain else None
        if dataset is None:
            return None
        dataset.set_epoch(epoch)
        _draw_sample(dataset, custom=self.has_custom_batches)
        return self.survey_of(split, dataset, training=True)

    def adopt(self, survey: Survey) -> None:
        """Make a foreseen survey the present one."""
        self.task.datasets[survey.name] = survey.source.dataset
        self._surveys[survey.name, True] = survey

    def _check_named_shapes(self, survey: Survey) -> None:
        if not self.options.input_shapes:
            return
        shapes = survey.source.named_shapes(self.options.input_shapes)
        homeless = survey.examples[shaping.assign(survey.lengths, shapes)[survey.examples] < 0]
        if len(homeless):
            worst = int(homeless[survey.lengths[homeless].max(axis=1).argmax()])
            raise UsageError(
                f"{len(homeless)} examples of {survey.name!r} fit none of --input-shapes. The "
                f"longest is {survey.source.describe(worst)}, with "
                f"{survey.lengths[worst].tolist()}. "
                f"Add a shape of that length, or skip them with {survey.source.length_flags} "
                f"{max(shapes[-1].lengths)}."
            )

    def custom_batching(
        self, surveys: Sequence[Survey], histograms: list[LengthHistogram], training: bool
    ) -> CustomBatching:
        """For `--pack` and `--input-shapes`."""
        source, options = surveys[0].source, self.options
        limits = self.limits(surveys[0], training)
        if options.pack and not source.packable:
            raise UnsupportedError(
                f"--pack does not support --task {lookup(self.cfg, 'task._name')}"
            )
        if options.input_shapes:
            for survey in () if training else surveys:
                self._check_named_shapes(survey)
            shapes = source.named_shapes(options.input_shapes)
            shaping.check_shapes(shapes, limits)
            if not options.pack:
                shapes = _within_positions(shapes, limits, histograms)
        else:
            shapes = packed_shapes(histograms, limits, options.num_batch_buckets or 2)
        manner = options.pack, source.alike, source.whole_samples
        return CustomBatching(shapes, self.replicas, limits.row_multiple, *manner)


def _draw_sample(dataset: Any, custom: bool) -> bool:
    """Returns whether the data set's examples have changed."""
    return hasattr(dataset, "draw_sample") and dataset.draw_sample(custom)


def _within_positions(
    shapes: Sequence[Shape], limits: Limits, histograms: list[LengthHistogram]
) -> tuple[Shape, ...]:
    """A shape cannot be longer than the model's table of positions."""
    if limits.max_lengths is None:
        return tuple(shapes)
    # fairseq's filter overlooks the token of --add-bos-token.
    most = np.max(
        [limits.max_lengths, *(histogram.longest.max(axis=0) for histogram in histograms)], axis=0
    )
    cut = tuple(replace(s, lengths=tuple(map(min, s.lengths, most.tolist()))) for s in shapes)
    for old, new in zip(shapes, cut, strict=True):
        if old != new:
            logger.warning("the shape %s becomes %s, since no example may be longer", old, new)
    return cut
