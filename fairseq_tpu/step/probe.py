"""Check on the host that our model, on a few examples in one kind of layout, is the stock one."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.data.batching.layout import Kind
from fairseq_tpu.data.batching.shapes import Shape, sizes_of
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.data.feeding.survey import Survey
from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import make_static
from fairseq_tpu.modules import dropout
from fairseq_tpu.modules.static_model import Allows, Settings
from fairseq_tpu.operations.conditions import Conditions, Site, line_at
from fairseq_tpu.operations.names import spans_as_tensors
from fairseq_tpu.step import differences, scoring
from fairseq_tpu.step.differences import Result
from fairseq_tpu.step.stand_ins import SPANS, Dropout, FixedNoise, Smoothed
from fairseq_tpu.user_code.blame import Outputs
from fairseq_tpu.user_code.foreign import is_foreign, is_foreign_file
from fairseq_tpu.user_code.snapshot import Snapshot
from fairseq_tpu.xla.nests import map_arrays

_MANY_ROWS, _MANY_ROWS_SLOTS, _SKIPPING = 12, 2048, 6
_LEAST_TOLERANCE, _OVER_ROUNDING = 1e-4, 30
"""A user's code may differ by so many times what it does without any padding."""

Hooks = Callable[[int, Callable[[], None]], Any]
"""Calls the function amid the model's and the task's hooks of that update."""
Score = Callable[[], tuple[float, float, list[dict[str, Any]]]]


@dataclass
class Finding:
    difference: str | None = None
    """In the loss, the sample size, a gradient or a buffer."""
    figures: list[str] = field(default_factory=list)
    """The logged figures that differ."""


@dataclass(frozen=True)
class _Part:
    """A batch of ours."""

    batch: Batch
    shape: Shape
    sample: Sample


def _differentiate(loss: Tensor) -> float:
    if loss.requires_grad:
        loss.backward()  # fairseq's checkpointing refuses autograd.grad.
    return loss.item()


class Probe:
    def __init__(
        self,
        task: Any,
        model: Any,
        objective: Objective,
        survey: Survey,
        settings: Settings,
        hooks: Hooks | None,
    ) -> None:
        """Without `hooks`, it validates."""
        self._task, self._model, self._objective, self._hooks = task, model, objective, hooks
        self._training = hooks is not None
        self.take_examples_from(survey)
        self._span, self._has_drawn = SPANS[0], False
        self.saw_state = False
        """Whether a forward pass has changed a tensor, of which each replica then has its own."""
        self._settings = replace(
            settings,
            dtype=torch.float32,
            sparse_tables=False,
            around=settings.around & ~Allows.SHARED_DRAWS,
            plain_dropout=True,
        )
        self.conditions = Conditions()
        self.rates: dropout.Rates = []
        """Those that `--parity` has switched off, and that are checked all the same."""

    def take_examples_from(self, survey: Survey) -> None:
        """A task may resample its data set in place, so a survey holds for one epoch."""
        self._survey, self._source = survey, survey.source.for_probe()
        examples = survey.examples[:100_000]  # Sorting all would take seconds.
        sizes = sizes_of(survey.lengths[examples])
        order = np.argsort(sizes, kind="stable")
        self._by_size = examples[order], sizes[order]

    def check(self, kind: Kind, updates: int | None, regrouped: bool = True) -> Finding:
        """As at that update, or else as things stand. No tensor or attribute is left changed.

        Batches of our own may be packed without being `regrouped`.
        """
        with self._aside(updates):
            self._in_parts = kind.regroups and regrouped
            finding = self._attempt(kind, self._few_examples(0), 0)
            # Rounding may tip a close choice, such as a quantiser's, and will not do so thrice.
            for number in (1, 2):
                if finding.difference and self._is_tested:
                    finding = self._attempt(kind, self._few_examples(number), number)
            further = [(self._few_examples(0), span) for span in SPANS[1:] if self._has_drawn]
            # A term may need more examples, such as two of one class.
            if not self._is_tested and len(many := self._many_examples()):
                further.append((many, SPANS[0]))
            if not self._is_tested:
                # Alone, an example has no padding, for which code may have another branch.
                variants = self._source.variants()
                alone = variants if len(variants) > 1 else self._few_examples(0)[-1:]
                further += [(np.array([example]), SPANS[0]) for example in alone]
            for examples, span in further:
                if not finding.difference:
                    self._span = span
                    more = self._attempt(kind, examples, 3)
                    finding = Finding(
                        more.difference, [*dict.fromkeys(finding.figures + more.figures)]
                    )
            for example in self._many_examples()[:_SKIPPING]:  # One may have nothing for a branch.
                if self._unproven() and not finding.difference:
                    self._span = SPANS[0]
                    finding.difference = self._attempt(kind, np.array([example]), 3).difference
            if self._in_parts and self._unproven():
                finding.difference = finding.difference or "it branches on what its batch holds"
        return finding

    def _unproven(self) -> bool:
        return any(map(self.conditions.is_unproven, self.conditions.kept))

    def branch_at_fault(self) -> str | None:
        """The line of one whose other side the stock model has taken."""
        conditions = self.conditions
        taken = (
            x
            for x in conditions.kept
            if is_foreign_file(x[0].co_filename) and not conditions.is_unproven(x)
        )
        return next(map(line_at, taken), None)

    def line_that_counts_padding(self, updates: int | None) -> str | None:
        """The first of the user's whose result has no padding left, and still depends on it."""
        with self._aside(updates):
            self._in_parts = False
            self._prepare(Kind.EXACT_ROWS, self._few_examples(0), 0)
            for span in SPANS:
                self._span, exact, padded = span, Outputs(), Outputs()
                for kind, outputs in ((Kind.EXACT, exact), (Kind.EXACT_ROWS, padded)):
                    self._rounds(outputs.around(functools.partial(self._ours, self._parts(kind))))
                if (line := exact.first_line_unlike(padded)) or not self._has_drawn:
                    return line
        return None

    @contextlib.contextmanager
    def _aside(self, updates: int | None) -> Iterator[None]:
        model, criterion, self._updates = self._model, self._objective.criterion, updates
        self._span, self._has_drawn = SPANS[0], False
        with Snapshot([model, criterion, self._task]), torch.random.fork_rng(devices=[]):
            dropout.set_rates(self.rates)
            model.train(self._training)
            criterion.train(self._training)
            yield

    def _few_examples(self, number: int) -> np.ndarray:
        """Short ones, of different lengths."""
        examples, sizes = self._by_size
        _, firsts = np.unique(sizes, return_index=True)
        chosen = np.unique(firsts[np.minimum(number + np.array([0, 3, 8]), len(firsts) - 1)])
        return np.sort(examples[:2] if len(chosen) == 1 else examples[chosen])

    def _many_examples(self) -> np.ndarray:
        """Of the shorter half, unless that would take long."""
        examples, sizes = self._by_size
        half = len(examples) // 2
        rows = min(_MANY_ROWS, _MANY_ROWS_SLOTS // max(1, sizes[half]), half + 1)
        return examples[np.linspace(0, half, rows * (rows > 3)).astype(int)]

    def _roomy_shape(self, batch: Batch, filler: bool) -> Shape:
        lengths = self._survey.lengths[batch.examples]
        needed = lengths.max(axis=0) if batch.rows is None else lengths.sum(axis=0)
        room = needed + np.maximum(5, needed // 8)
        room[1:] += room[1:] == room[0]  # So that a tensor's size shows which field it runs over.
        ceilings = self._source.ceilings(self._survey.max_positions)
        if ceilings and batch.rows is None:
            room = np.maximum(np.minimum(room, ceilings), needed)
        return Shape(filler + (len(batch) if batch.rows is None else 1), tuple(room.tolist()))

    def _part(self, kind: Kind, examples: np.ndarray) -> _Part:
        batch = Batch(examples, np.zeros_like(examples) if kind is Kind.PACKED else None)
        shape = self._roomy_shape(batch, filler=kind <= Kind.FILLED)
        sample = self._sample
        if kind.regroups:
            sample = self._source.collate(batch, shape, (self._number,))
        widths = self._source.widths(sample)
        lengths = widths if kind is Kind.EXACT else tuple(map(max, shape.lengths, widths))
        return _Part(batch, Shape(shape.rows, lengths), sample)

    def _parts(self, kind: Kind) -> list[_Part]:
        """Apart, each example loses some of its company, which shows whether that counts."""
        examples = self._examples
        apart = np.arange(len(examples)) % 3 == 1
        shares = [examples[~apart], examples[apart]] if self._in_parts else [examples]
        return [self._part(kind, share) for share in shares if len(share)]

    def _prepare(self, kind: Kind, examples: np.ndarray, number: int) -> list[_Part]:
        self._examples, self._number, whole = examples, number, Batch(examples, None)
        self._sample = self._source.collate(whole, self._roomy_shape(whole, True), (number,))
        parts = self._parts(kind)
        longest = max(max(part.shape.lengths) for part in parts)
        settings = replace(self._settings, longest=longest, packed=kind is Kind.PACKED)
        self._static = make_static(self._model, settings)
        ours = (self._objective, self._objective.criterion, self._source)
        self._is_tested = not (self._static.has_own_code or any(is_foreign(type(x)) for x in ours))
        return parts

    def _attempt(self, kind: Kind, examples: np.ndarray, number: int) -> Finding:
        parts, learned = self._prepare(kind, examples, number), self._settings.learned
        self._branches: dict[Site, set[bool]] = defaultdict(set)
        try:
            stock = self._rounds(self._stock)
        except Exception:
            if len(examples) == 1 and number:  # It may never get such a batch.
                return Finding()
            raise
        for site, values in self._branches.items():
            self.conditions.seen[site] |= values
        self.saw_state |= stock[0].has_state
        if self._in_parts and stock[0].has_state:
            return Finding("its forward pass keeps state for each replica")
        self._objective.note_stock_log(stock[0].sample_size, stock[0].logs[0], len(examples))
        finding = self._compare(kind, stock, parts)
        if finding.difference and learned and "time_major" not in learned:
            before = dict(learned)
            learned.clear()
            learned["time_major"] = True  # A batch norm's rows may be flattened either way.
            if not (turned := self._compare(kind, stock, parts)).difference:
                return turned
            learned.clear()
            learned.update(before)
        if finding.difference:
            shapes = " and ".join(str(part.shape) for part in parts)
            finding.difference = (
                f"On {len(examples)} examples in the shape {shapes}, {finding.difference}"
            )
        return finding

    def _compare(self, kind: Kind, stock: list[Result], parts: list[_Part]) -> Finding:
        counts = self._source.count(self._sample, Batch(self._examples, None), parts[0].shape)
        tokens = counts.get("ntokens") or int(stock[0].sample_size)
        pairs = list(zip(stock, self._rounds(functools.partial(self._ours, parts)), strict=True))

        def difference(tolerance: float) -> str | None:
            found = (differences.difference(*pair, tokens, tolerance) for pair in pairs)
            return next(filter(None, found), None)

        tested = self._is_tested
        tolerance = differences.TESTED_TENSOR_TOLERANCE if tested else differences.TENSOR_TOLERANCE
        finding = Finding(difference(tolerance))
        if idle := self.branch_at_fault() and pairs[0][1].tensors.keys() - stock[0].tensors.keys():
            finding.difference = finding.difference or f"fairseq lacks {min(idle)}"
        # A light term may hide within that tolerance, unless this model's rounding needs it all.
        judged = not tested and kind is not Kind.EXACT and self._source.width_multiple()
        if judged and not finding.difference and difference(_LEAST_TOLERANCE):
            exact = self._rounds(
                functools.partial(self._ours, [self._part(Kind.EXACT, self._examples)])
            )
            rounding = max(
                differences.largest_gap(*x, tokens) for x in zip(stock, exact, strict=True)
            )
            finding.difference = difference(_LEAST_TOLERANCE + _OVER_ROUNDING * rounding)
        if not finding.difference and (self._in_parts or not tested):
            criterion = None if tested else self._objective.criterion
            finding.figures = differences.other_figures(*pairs[0], self._task, criterion)
        return finding

    def _run_hooks(self) -> None:
        """Leaves things as the criterion would find them."""
        if self._updates is None:
            return
        if self._hooks is None:
            self._model.set_num_updates(self._updates)
            return
        roots, within = [*self._static.roots(), self._task], []
        # A hook that cannot run is refused later, in words of its own.
        with contextlib.suppress(UnsupportedError):
            self._hooks(self._updates, lambda: within.append(Snapshot(roots)))
        for snapshot in within:
            snapshot.restore()

    def _rounds(self, score: Score) -> list[Result]:
        """Twice for a user's code, so that what it carries from one batch to the next shows."""
        static, has_own_code = self._static, self._static.has_own_code
        self._originals = [*static.trained(), *static.fixed()]
        self._values = [  # A batch norm changes its buffers in place.
            x.detach()
            if isinstance(x, torch.nn.Parameter) and not has_own_code
            else x.detach().clone()
            for x in self._originals
        ]
        with Snapshot([*static.roots(), self._task]), torch.set_grad_enabled(self._training):
            with Smoothed(), static.given(self._originals, self._values, {}):
                self._run_hooks()
            dropout.switch_off(self._model, layer_drop_only=True)
            static.updates = self._updates or 0
            return [self._round(score) for _ in range(2 if has_own_code else 1)]

    def _round(self, score: Score) -> Result:
        static, originals, trained = self._static, self._originals, len(self._static.trained())
        values = self._values = [
            value.detach().requires_grad_(self._training and n < trained and original.requires_grad)
            for n, (value, original) in enumerate(zip(self._values, originals, strict=True))
        ]
        with static.given(originals, values, {}) as standing_in:
            before = Snapshot([*static.roots(), self._objective.task])
            unchanged = [value.clone() for value in values[trained:] if static.has_own_code]
            loss, size, logs = score()
            changed = standing_in.changed()
            if score != self._stock:
                before.forget_tensors()
            else:  # Not every kernel marks what it changes, and a trace would miss that.
                pairs = enumerate(zip(values[trained:], unchanged, strict=False), trained)
                changed = {n: x for n, (x, old) in pairs if not x.equal(old)} | changed
        if min(changed, default=trained) < trained:
            raise UnsupportedError(
                "its forward pass changes a weight that trains; do that in set_num_updates"
            )
        known = static.names()
        names = [known.get(id(original), f"tensor {n}") for n, original in enumerate(originals)]
        tensors = {f"the gradient of {n}": x.grad for n, x in zip(names, values, strict=True)}
        for index, value in changed.items():
            values[index] = value.detach().clone()
        if static.has_own_code:
            state = zip(names[trained:], values[trained:], strict=True)
            tensors |= {f"the value of {name}": value.clone() for name, value in state}
        found = {name: x.to_dense().float() for name, x in tensors.items() if x is not None}
        return Result(float(loss), float(size), logs, found, has_state=bool(changed))

    @contextlib.contextmanager
    def _scoring(self) -> Iterator[Smoothed]:
        """For one batch."""
        stand_in = Dropout(tells_passes_apart=not self._is_tested)
        torch.manual_seed(0)
        noise = FixedNoise(self._span)
        with stand_in.standing_in(), Smoothed() if self._is_tested else noise as mode:
            yield mode
        self._has_drawn |= bool(noise.draws)

    def _stock(self) -> tuple[float, float, list[dict[str, Any]]]:
        static, objective = self._static, self._objective
        classes = () if self._source.draws_masks else scoring.classes_of(static, objective)
        with self._scoring() as mode, self._source.for_stock_model(self._sample) as plain:
            mode.branches = self._branches
            with spans_as_tensors(classes, torch.device("cpu")):
                loss, size, logged = objective.run(
                    self._model, copy.deepcopy(plain), static.updates
                )
            return _differentiate(loss), size, [logged]

    def _ours(self, parts: list[_Part]) -> tuple[float, float, list[dict[str, Any]]]:
        static, objective, loss, size = self._static, self._objective, 0.0, 0.0
        logs: list[dict[str, Any]] = []
        knobs = static.knobs_at(static.updates)
        knobs["gates"] = torch.ones(len(static.gates))
        for part in parts:
            for arrays in with_counts(self._source, part.sample, part.batch, part.shape):
                static.inputs = unpack_counts(map_arrays(torch.from_numpy, arrays)) | knobs
                with self._scoring():
                    scores = scoring.score(static, objective, static.inputs, self.conditions)
                    loss += _differentiate(scores["loss"])
                size += float(scores["sample_size"])
                if objective.logs:
                    logs.append(scores["logged"])
                else:
                    sums = {name: scores[name].item() for name in objective.statistics}
                    logs += objective.logging_outputs(sums, 1)
        return loss, size, logs
