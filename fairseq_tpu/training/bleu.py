"""`--eval-bleu`, on stock's own validation batches: `max_len_a` counts a batch's width."""

import functools
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

from fairseq import utils

from fairseq_tpu.config.job import options_of
from fairseq_tpu.data.batching.shapes import Limits
from fairseq_tpu.generation import generator as standing_in
from fairseq_tpu.generation.engine import Engine
from fairseq_tpu.generation.resident import Resident
from fairseq_tpu.generation.rules import Rules, tags_in_output
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.training.task_hooks import own_hooks

logger = logging.getLogger(__name__)


def wants_bleu(task: Any) -> bool:
    """A task's own valid_step scores as it likes."""
    asked = getattr(task.cfg, "eval_bleu", False) and hasattr(task, "_inference_with_bleu")
    return bool(asked) and "valid_step" not in own_hooks(task)


class Bleu:
    def __init__(self, cfg: Any, task: Any, model: Any, replicas: int) -> None:
        self._cfg, self._task, self._model, self._replicas = cfg, task, model, replicas
        self.subsets: list[str] = cfg.dataset.valid_subset.split(",")
        self._batches: dict[str, list[Any]] = {}
        self.on_devices: standing_in.OnDevices | None = None
        self.strips_tags = bool(tags_in_output(task.sequence_generator, task.target_dictionary))
        if self.strips_tags:
            logger.warning(
                "--eval-bleu leaves the language tag out, as fairseq-generate does. fairseq's own "
                "--eval-bleu counts it as words, and so logs a higher BLEU."
            )

    def batches(self, subset: str) -> list[Any]:
        if subset not in self._batches:
            task, data = self._task, self._cfg.dataset
            epochs = task.get_batch_iterator(
                dataset=task.dataset(subset),
                max_tokens=data.max_tokens_valid,
                max_sentences=data.batch_size_valid,
                max_positions=utils.resolve_max_positions(
                    task.max_positions(), self._model.max_positions()
                ),
                ignore_invalid_inputs=data.skip_invalid_size_inputs_valid_test,
                required_batch_size_multiple=data.required_batch_size_multiple,
                seed=self._cfg.common.seed,
                disable_iterator_cache=True,
            )
            batches = epochs.next_epoch_itr(shuffle=False, set_dataset_epoch=False)
            # fairseq takes one step more than the flag says.
            steps = data.max_valid_steps
            most = None if steps is None else (steps + 1) * self._replicas
            self._batches[subset] = list(itertools.islice(filter(None, batches), most))
        return self._batches[subset]

    def _all_batches(self) -> list[Any]:
        return [sample for subset in self.subsets for sample in self.batches(subset)]

    def longest(self) -> int:
        """The positions that decoding needs."""
        if standing_in.against_search(generator := self._task.sequence_generator):
            return 0
        width = max(sample["net_input"]["src_tokens"].size(1) for sample in self._all_batches())
        return max(width, Rules.of(generator).steps_for(width))

    def _against_devices(self, forward: Forward) -> str | None:
        task = self._task
        if options_of(self._cfg).generate_on_host:
            return "--generate-on-host"
        if any(map(standing_in.is_users, (task._inference_with_bleu, task.inference_step))):
            return f"{type(task).__name__}'s own decoding"
        if own_hooks(task):
            return f"{type(task).__name__}'s hooks, which may change the model"
        reason = standing_in.against_search(task.sequence_generator)
        return reason or standing_in.against_model(forward.static)

    def move_to_devices(self, forward: Forward, may_gather: bool) -> None:
        """Or say why not. For `may_gather`, see `Engine`."""
        reason, data = self._against_devices(forward), self._cfg.dataset
        if reason is None:
            limits = Limits(data.max_tokens_valid, data.batch_size_valid)
            model = Resident(forward.static, forward.weights)
            engine = Engine([model], forward.devices, limits, forward.policy, may_gather)
            self.on_devices = standing_in.OnDevices(self._task.sequence_generator, engine)
            if not all(map(self.on_devices.can_take, self._all_batches())):
                reason, self.on_devices = "batches that are very long, or have further inputs", None
        if reason is not None:
            logger.warning("--eval-bleu decodes on the host, because of %s", reason)

    def calls(self, subset: str) -> list[Any]:
        assert self.on_devices is not None
        task = self._task
        infer = functools.partial(task.inference_step, task.sequence_generator, [self._model])
        return self.on_devices.calls([functools.partial(infer, x) for x in self.batches(subset)])

    def count_graphs(self) -> int:
        if (devices := self.on_devices) is None:
            return 0
        sentences = (devices.rows_of(self.calls(subset)) for subset in self.subsets)
        return len({graph for subset in sentences for graph in devices.search.graphs_for(subset)})

    def compile(self) -> None:
        if (devices := self.on_devices) is not None:
            with devices.engine.gathered():
                for subset in self.subsets:
                    devices.search.compile(devices.rows_of(self.calls(subset)))

    def counts(
        self, subset: str, index: int, count: int, move: Callable[[Any], Any] = lambda x: x
    ) -> dict[str, int]:
        """For a logging output. Each of `count` processes counts a share."""
        task, generator, counts = self._task, self._task.sequence_generator, Counter[str]()
        generate = generator.generate
        if self.on_devices is not None:
            with self.on_devices.engine.gathered():
                self.on_devices.prepare(self.calls(subset))
            generate = self.on_devices.generate
        self._model.eval()
        with replaced(generator, "generate", generate):
            for sample in self.batches(subset)[index::count]:
                bleu = task._inference_with_bleu(generator, move(sample), self._model)
                counts.update(_bleu_sys_len=bleu.sys_len, _bleu_ref_len=bleu.ref_len)
                for name, orders in (("counts", bleu.counts), ("totals", bleu.totals)):
                    counts.update({f"_bleu_{name}_{n}": count for n, count in enumerate(orders)})
        if counts and not counts["_bleu_totals_0"]:
            # For empty hypotheses fairseq would log no BLEU at all, and then fail to find it.
            counts["_bleu_totals_0"] = 1
        return dict(counts)
