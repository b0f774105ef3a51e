"""`fairseq-generate --tpu` and `fairseq-interactive --tpu`: stock's commands, with our generator.

Stock code sees a job on the host. We meet it where it sets up its task.
"""

import functools
import logging
from argparse import Namespace
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from fairseq.dataclass.configs import GenerationConfig

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.data.batching.shapes import Limits
from fairseq_tpu.errors import UnsupportedError, UsageError, without_traceback
from fairseq_tpu.generation import generator as standing_in
from fairseq_tpu.generation.engine import Engine
from fairseq_tpu.generation.resident import Resident, rewritten
from fairseq_tpu.xla import diagnostics, runtime
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.program import Policy

logger = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 12000
"""fairseq-generate's."""
_BATCHES_PER_DEVICE, _MOST_SENTENCES, _MOST_NUMBERS = 32, 2**15, 2**27
"""How far we read ahead."""

_requested: "Job | None" = None
"""What the command line asked for, if that is generation on the devices."""


@dataclass(frozen=True)
class Job:
    args: Namespace
    options: PluginConfig
    bf16: bool
    devices: int

    @property
    def buffer(self) -> int | None:
        """How many sentences fairseq-interactive reads at a time."""
        return max(1, self.args.buffer_size) if hasattr(self.args, "buffer_size") else None

    def open_devices(self) -> Devices:
        devices = runtime.start_for_inference(self.options, self.devices)
        if devices.hosts > 1 and self.buffer and self.args.input == "-":
            raise UsageError(
                "the hosts of a pod need the same input; give each the file as --input"
            )
        flags = [f"{x.name} {getattr(self.args, x.name, 0)}" for x in fields(GenerationConfig)]
        devices.pod.require_same("flags of the search", [np.array([*flags, self.bf16])])
        return devices

    def limits(self) -> Limits:
        tokens, rows = self.args.max_tokens, self.args.batch_size
        if tokens is None and rows is None:
            return Limits(max_rows=self.buffer) if self.buffer else Limits(_DEFAULT_MAX_TOKENS)
        return Limits(tokens, rows)


class _ReadAhead:
    """A stock iterator of batches, which says what it has read before it hands that out."""

    def __init__(
        self, batches: Any, devices: Callable[[], int], tell: Callable[[list[Any], bool], None]
    ) -> None:
        """`tell` gets the batches, and whether more will follow."""
        self._batches, self._devices, self._tell = batches, devices, tell

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        window, sentences, numbers = [], 0, 0
        for count, sample in enumerate(self._batches, 1):
            window.append(sample)
            source = sample.get("net_input", {}).get("src_tokens")
            if source is not None:
                sentences, numbers = sentences + len(source), numbers + source.numel()
            full = len(window) == _BATCHES_PER_DEVICE * self._devices() or count == len(self)
            if full or sentences > _MOST_SENTENCES or numbers > _MOST_NUMBERS:
                self._tell([batch for batch in window if "net_input" in batch], count < len(self))
                yield from window
                window, sentences, numbers = [], 0, 0


class _Generation:
    """Takes over three methods of one task."""

    def __init__(self, job: Job, task: Any) -> None:
        self._job, self._task = job, task
        self._on_devices: standing_in.OnDevices | None = None
        self._upcoming: list[Any] = []
        self._sentences, self._warned = 0, False
        if not standing_in.is_users(task.inference_step):
            self._wrap("inference_step", self._infer)
            self._wrap("get_batch_iterator", self._read_ahead)
        self._wrap("build_generator", self._build)

    def _wrap(self, name: str, method: Callable[..., Any]) -> None:
        vars(self._task)[name] = functools.partial(method, getattr(self._task, name))

    def _build(self, build: Callable[..., Any], models: Any, *args: Any, **kwargs: Any) -> Any:
        stock = build(models, *args, **kwargs)
        # A task with --eval-bleu builds one of its own, while the model has yet to be loaded.
        if all(getattr(model, "_is_generation_fast", False) for model in models):
            with without_traceback():
                self._take_over(stock, models)
        return stock

    def _take_over(self, stock: Any, models: list[Any]) -> None:
        job, statics = self._job, []
        reason = standing_in.against_search(stock)
        for model in models:
            try:
                if reason is None:
                    statics.append(rewritten(model, job.bf16, standing_in.positions_of(model)))
                    reason = standing_in.against_model(statics[-1])
            except UnsupportedError:
                reason = type(model).__name__
        if reason is not None:
            logger.warning("generation runs on the host, in fp32, because of %s", reason)
            return
        devices = job.open_devices()
        policy = Policy(replay=not job.options.no_replay)
        engine = Engine(
            [Resident.upload(x, devices) for x in statics], devices, job.limits(), policy
        )
        on_host = functools.partial(self._on_host, stock.generate)
        self._on_devices = standing_in.OnDevices(stock, engine, on_host)
        self._on_devices.expected = job.buffer
        vars(stock)["generate"] = without_traceback()(self._on_devices.generate)

    def _on_host(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._warned:
            logger.warning("a batch that is very long, or has further inputs, runs on the host")
        self._warned = True
        return generate(*args, **kwargs)

    def _read_ahead(self, make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        epochs = make(*args, **kwargs)
        begin = epochs.next_epoch_itr

        def read_ahead(*args: Any, **kwargs: Any) -> Any:
            return _ReadAhead(begin(*args, **kwargs), self._count_devices, self._expect)

        epochs.next_epoch_itr = read_ahead
        return epochs

    def _count_devices(self) -> int:
        return self._on_devices.engine.devices.count if self._on_devices else 1

    def _expect(self, samples: list[Any], more: bool) -> None:
        self._upcoming = samples
        if self._on_devices is not None and more and not self._job.buffer:
            self._on_devices.expected = _MOST_SENTENCES

    def _infer(
        self, infer: Callable[..., Any], generator: Any, models: Any, sample: Any, **options: Any
    ) -> Any:
        samples, self._upcoming = self._upcoming, []
        if samples and self._on_devices is not None:
            size = self._job.args.prefix_size * (options.get("prefix_tokens") is not None)

            def step(batch: Any) -> None:
                prefix = batch["target"][:, :size] if size else None
                infer(generator, models, batch, prefix_tokens=prefix)

            calls = self._on_devices.calls([functools.partial(step, batch) for batch in samples])
            with without_traceback():
                self._on_devices.prepare(calls)
            self._report(sum(len(call.source) for call in calls))
        return infer(generator, models, sample, **options)

    def _report(self, sentences: int) -> None:
        assert self._on_devices is not None
        self._sentences += sentences
        engine = self._on_devices.engine
        if self._job.options.metrics_debug:
            logger.info("%s", diagnostics.metrics_report())
        if not self._job.buffer:
            logger.info(
                "so far: %d sentences in %d steps and %d reads; %d graphs compiled in %.1f s%s",
                *(self._sentences, engine.steps, engine.reads, *diagnostics.compiles()),
                f"; {engine.live_rows / engine.computed_rows:.1%} live rows"
                if engine.steps
                else "",
            )


def request(job: Job) -> None:
    """For the rest of this process, since a command's `main` is out of our reach."""
    global _requested
    _requested = job


def generating_on_devices(setup_task: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(setup_task)
    def set_up(*args: Any, **kwargs: Any) -> Any:
        task = setup_task(*args, **kwargs)
        if _requested is not None:
            _Generation(_requested, task)
        return task

    return set_up
