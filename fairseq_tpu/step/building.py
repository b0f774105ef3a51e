"""From a stock model to its forward pass on the devices, with every check on the way."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from fairseq_tpu.batching.deal import Layout, replicas_of_host
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import Reasons, UnsupportedError, UsageError
from fairseq_tpu.family import make_static
from fairseq_tpu.feeding.groups import GroupMaker
from fairseq_tpu.feeding.survey import Survey
from fairseq_tpu.job import XlaSettings, lookup
from fairseq_tpu.modules.static_model import Allows, Settings
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.options import PluginConfig
from fairseq_tpu.step.blame import explained, users_line
from fairseq_tpu.step.device_state import Spread, Weights
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.step.probe import Probe
from fairseq_tpu.step.python_state import Snapshot
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.diagnostics import blamed_line, silenced
from fairseq_tpu.xla.program import Policy
from fairseq_tpu.xla.tracing import HostReadError, trace

logger = logging.getLogger(__name__)

_MANY_UPDATES = 100_000

Work = tuple[bool, Survey, Layout]
"""Whether it trains, its data, and its shapes."""


def flag_of(cfg: Any, group: str) -> str:
    """A part of the job, in the words of its command line."""
    name = lookup(cfg, f"{group}._name")
    return (
        f"--arch {lookup(cfg, 'model.arch') or name}" if group == "model" else f"--{group} {name}"
    )


def group_maker_for(devices: Devices, replicas: int, training: bool) -> GroupMaker:
    own = replicas_of_host(replicas, devices.count, devices.host, devices.hosts)
    return GroupMaker(own, padded=True, keep_samples=not training, alone=devices.hosts == 1)


@dataclass
class Builder:
    cfg: Any
    model: Any
    objective: Objective
    devices: Devices
    settings: XlaSettings
    options: PluginConfig
    rules: Sequence[Rule] = ()
    has_hooks: bool = False
    """Whether the task has code of its own that may change the model."""
    longest: int = 0
    """How many positions it needs, if more than the shapes have."""

    def model_settings(self, longest: int) -> Settings:
        objective, around = self.objective, Allows.ALL
        if self.has_hooks:
            around &= ~Allows.REPLAY
        if objective.logs:
            around = Allows.NOTHING
        optimized = frozenset(id(x) for rule in self.rules for x in rule.group["params"])
        return Settings(
            torch.bfloat16 if self.settings.bf16 else torch.float32,
            longest,
            self.options.pack,
            objective.masked_lm,
            self.settings.sparse_tables,
            objective.criterion,
            around,
            optimized or None,
        )

    def _suspects(self, own_model: bool) -> str:
        groups = ["model"] * (own_model or not self.objective.logs)
        groups += ["criterion"] * self.objective.logs
        return " with ".join(flag_of(self.cfg, group) for group in groups)

    @contextlib.contextmanager
    def _checking(self, suspects: str, own_code: bool) -> Iterator[None]:
        try:
            yield
        except HostReadError as error:
            raise UnsupportedError(f"{suspects}: {explained(error)}") from None
        except UnsupportedError as error:
            line = f", at {line}" if (line := users_line(error)) else ""
            raise UnsupportedError(*(f"{suspects}: {text}{line}" for text in error.args)) from None
        except Exception as error:
            if isinstance(error, UsageError) or not own_code:
                raise
            line = users_line(error) or blamed_line(error)
            raise UnsupportedError(f"{suspects}: {line} fails in the checks: {error!r}") from None

    def build(self, work: list[Work], updates: int, policy: Policy | None = None) -> Forward:
        """Rewrite the model, check the result against the original, and move it to the devices."""
        longest = max(max(shape.lengths) for *_, layout in work for shape in layout.shapes)
        settings, reasons = self.model_settings(max(longest, self.longest)), Reasons()
        with reasons.about(flag_of(self.cfg, "model")):
            static = make_static(self.model, settings)
        reasons.raise_any()
        if self.settings.recompute and not static.recomputes:
            logger.warning("--checkpoint-activations has no effect on this model")
        (training, survey, layout), *_ = work
        suspects = self._suspects(bool(static.against(Allows.REPLAY)))
        policy = policy or Policy(replay=not self.options.no_replay)
        probe = None
        if survey.source.probed and not next(self.model.parameters()).is_meta:
            probe = Probe(self.model, self.objective, survey, settings, training)

        def compare(updates: int) -> None:
            with self._checking(suspects, static.has_own_code):
                if probe is not None:
                    probe.run(updates)

        with reasons.about():
            compare(updates)
            if training and static.has_own_code:  # A term may begin with a weight of zero.
                compare(max(updates, self.cfg.optimization.max_update or _MANY_UPDATES))
        static.separate.move_to(self.devices, self.options.tpu_model_parallel_group_len, policy)
        turns = layout.replicas // self.devices.count
        job = self.settings if self.rules else replace(self.settings, shard_optimizer=False)
        spread = Spread.of(job, static, self.devices)
        weights = Weights(static, self.devices, spread, self.rules, turns)
        forward = Forward(static, self.objective, weights, layout.replicas, policy)
        forward.num_updates = updates
        if forward.has_own_code:
            # Other operations may do what the probe has not seen.
            policy.on_late_compile = lambda: compare(forward.num_updates)
            for own in work:
                with reasons.about(), self._checking(suspects, static.has_own_code):
                    self._trace_once(forward, *own)
        reasons.raise_any()
        return forward

    def _trace_once(self, forward: Forward, training: bool, survey: Survey, layout: Layout) -> None:
        """What reads the host shows here, before anything is compiled."""
        maker = group_maker_for(self.devices, layout.replicas, training)
        (turn,) = forward.upload(maker.filler(survey.source, layout, layout.shapes[0])).turns
        gates = {"gates": np.ones((layout.replicas, len(forward.static.gates)))}
        inputs = turn | forward.knobs(**gates if forward.static.gates else {})

        def score() -> list[torch.Tensor]:
            with forward.on_one_replica(forward.weights.all(), inputs, training) as own:
                loss = forward.score(own)["loss"]
                if loss.requires_grad:
                    loss.backward()
            return []

        with Snapshot(forward.static.roots()), silenced():
            self.model.train(training)
            self.objective.criterion.train(training)
            trace(score)
