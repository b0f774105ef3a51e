"""From a stock model to its forward pass on the devices, with every check on the way."""

import contextlib
import logging
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from fairseq_tpu.config.job import XlaSettings, lookup
from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.data.batching.layout import Kind
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.feeding.groups import Group, GroupMaker, MicroBatch
from fairseq_tpu.data.feeding.planner import Planner
from fairseq_tpu.errors import Reasons, UnsupportedError, UsageError
from fairseq_tpu.family import make_static
from fairseq_tpu.modules.dropout import Rates
from fairseq_tpu.modules.static_model import Allows, Settings
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.choosing import LayoutChoice, Moments
from fairseq_tpu.step.device_state import ModelState, Spread, Weights
from fairseq_tpu.step.forward import Forward, Knobs
from fairseq_tpu.step.probe import Hooks, Probe
from fairseq_tpu.user_code.blame import explained, users_line
from fairseq_tpu.user_code.snapshot import Snapshot
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.diagnostics import silenced
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.tracing import HostReadError

logger = logging.getLogger(__name__)

MANY_UPDATES = 100_000


def flag_of(cfg: Any, group: str) -> str:
    """A part of the job, in the words of its command line."""
    name = lookup(cfg, f"{group}._name")
    architecture = lookup(cfg, "model.arch") or name
    return f"--arch {architecture}" if group == "model" else f"--{group} {name}"


def group_maker_for(devices: Devices, training: bool) -> GroupMaker:
    local = devices.count // devices.hosts
    first = devices.host * local
    return GroupMaker(devices.count, range(first, first + local), keep_samples=not training)


def fillers(devices: Devices, choice: LayoutChoice) -> Iterator[tuple[Shape, Group]]:
    """A step without examples in each shape, largest first."""
    maker = group_maker_for(devices, choice.planner.training)
    for shape in sorted(choice.layout.shapes, key=lambda x: (x.slots, x.lengths), reverse=True):
        for survey, _ in choice.planner.splits:
            if not survey.source.whole_samples or len(survey.examples_within(shape)):
                yield shape, maker.filler(survey, choice.layout, shape)
                break


def graphs_of(devices: Devices, choice: LayoutChoice) -> list[tuple[str, Group]]:
    """The shapes of each graph that the layout needs, and a filler that runs it."""
    found = [(str(shape), filler) for shape, filler in fillers(devices, choice)]
    if choice.layout.side_by_side:
        return [(" | ".join(shape for shape, _ in found), found[0][1])]
    return found


@dataclass
class Builder:
    cfg: Any
    task: Any
    model: Any
    objective: Objective
    devices: Devices
    settings: XlaSettings
    options: PluginConfig
    replicas: int
    rules: Sequence[Rule] = ()
    hooks: Hooks | None = None
    has_hooks: bool = False
    """Whether the task has code of its own that may change the model."""
    longest: int = 0
    """How many positions it needs, if more than the shapes have."""
    rates: Rates = field(default_factory=list)
    """Those that `--parity` has switched off."""
    choices: list[LayoutChoice] = field(default_factory=list)
    """One for each planner."""
    conditions: Conditions = field(default_factory=Conditions)

    def _model_settings(self) -> Settings:
        objective, around = self.objective, Allows.ALL
        if self.has_hooks:
            around &= ~Allows.REPLAY
        if objective.logs:
            around = Allows.NOTHING
        optimized = frozenset(id(x) for rule in self.rules for x in rule.group["params"])
        return Settings(
            dtype=torch.bfloat16 if self.settings.bf16 else torch.float32,
            longest=self.longest,
            packed=self.options.pack,
            masked_lm=objective.masked_lm,
            sparse_tables=self.settings.sparse_tables,
            criterion=objective.criterion,
            around=around,
            optimized=optimized or None,
        )

    def _suspects(self) -> str:
        own_model = bool(self._static.against(Allows.REPLAY))
        groups = ["model"] * (own_model or not self.objective.logs)
        groups += ["criterion"] * self.objective.logs + ["task"] * bool(self.objective.task)
        return " with ".join(flag_of(self.cfg, group) for group in groups)

    @contextlib.contextmanager
    def _checking(self) -> Iterator[None]:
        suspects, own_code = self._suspects(), self._static.has_own_code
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
            frame = traceback.extract_tb(error.__traceback__)[-1]
            line = users_line(error) or f"its batch or model, in {frame.name}(),"
            raise UnsupportedError(f"{suspects}: {line} fails in the checks: {error!r}") from None

    def _make_static(self, settings: Settings) -> None:
        reasons = Reasons()
        with reasons.about(flag_of(self.cfg, "model")):
            self._static = make_static(self.model, settings)
        reasons.raise_any()

    def choose(self, choice: LayoutChoice, moments: Moments = (None,)) -> bool:
        with self._checking():
            return choice.choose(moments)

    def _add_choice(
        self, planner: Planner, settings: Settings, updates: int, reasons: Reasons
    ) -> None:
        static, survey, probe = self._static, planner.survey, None
        least = Kind.PACKED
        trained = self.choices[0] if self.choices else None
        # Our own code treats padding alike in training and in validation.
        known = trained and not (trained.planner.has_own_batches or static.has_own_code)
        if trained and known:
            least = trained.layout.kind
        elif survey.source.probed and not next(self.model.parameters()).is_meta and not reasons:
            hooks = self.hooks if planner.training else None
            probe = Probe(self.task, self.model, self.objective, survey, settings, hooks)
            probe.rates, probe.conditions = self.rates, self.conditions
        of_training = trained.probe if trained else None
        best = self.cfg.checkpoint.best_checkpoint_metric if trained else None
        choice = LayoutChoice(planner, probe, static, self.objective, least, of_training, best)
        moments = [updates]
        if planner.training and static.has_own_code:  # A term may begin with a weight of zero.
            moments.append(max(updates, self.cfg.optimization.max_update or MANY_UPDATES))
        with reasons.about():
            self.choose(choice, moments)
        if not hasattr(choice, "layout"):  # The run ends, but a trace may find further reasons.
            choice = LayoutChoice(planner, None, static, self.objective)
            choice.choose(())
        self.choices.append(choice)

    def choose_layouts(self, planners: Sequence[Planner], updates: int) -> Reasons:
        """Rewrite the model, and check the result against the original."""
        self.longest = max(self.longest, *(planner.longest() for planner in planners))
        settings, reasons = self._model_settings(), Reasons()
        self._make_static(settings)
        for planner in planners:
            self._add_choice(planner, settings, updates, reasons)
        layouts = [choice.layout for choice in self.choices]
        longest = max(max(shape.lengths) for layout in layouts for shape in layout.shapes)
        packed = [layout for layout in layouts if layout.kind is Kind.PACKED]
        reaches = (x.longest_example or max(max(y.lengths) for y in x.shapes) for x in packed)
        settings = replace(
            settings, packed=bool(packed), longest_example=max(reaches, default=None)
        )
        self._make_static(replace(settings, longest=max(longest, self.longest)))
        one_graph = self.settings.one_graph and layouts[0].is_one_micro_step
        self.settings = replace(self.settings, one_graph=one_graph)
        return reasons

    def build(self, planners: Sequence[Planner], updates: int) -> Forward:
        """Choose the layouts, and move the rewritten model to the devices."""
        reasons = self.choose_layouts(planners, updates)
        static, policy = self._static, Policy(replay=not self.options.no_replay)
        if self.settings.recompute and not static.recomputed:
            logger.warning("--checkpoint-activations has no effect on this model")
        static.separate.move_to(self.devices, self.options.tpu_model_parallel_group_len, policy)
        micro_steps = -(-self.replicas // self.devices.count)
        job = self.settings if self.rules else replace(self.settings, shard_optimizer=False)
        spread = Spread.of(job, static, self.devices)
        weights = Weights(static, self.devices, spread, self.rules, micro_steps)
        forward = Forward(static, self.objective, weights, self.replicas, policy, self.conditions)
        forward.num_updates = updates
        for choice in self.choices if forward.has_own_code else ():
            with reasons.about(), self._checking():
                self._trace_once(forward, choice)
        reasons.raise_any()
        return forward

    def _trace_once(self, forward: Forward, choice: LayoutChoice) -> None:
        """What reads the host shows here, before anything is compiled."""
        training = choice.planner.training
        (micro_step,) = forward.upload(next(fillers(self.devices, choice))[1]).micro_steps
        gates = {"gates": np.ones((forward.replica_slots, len(forward.static.gates)))}
        knobs = forward.knobs(**gates if forward.static.gates else {})

        def score(state: ModelState, batch: MicroBatch, knobs: Knobs) -> Named:
            with forward.on_one_replica(forward.gathered(state), batch, knobs, training) as replica:
                loss = forward.score(replica)["loss"]
                if loss.requires_grad:
                    loss.backward()
            return {}

        with Snapshot([*forward.static.roots(), self.task]), silenced():
            self.model.train(training)
            self.objective.criterion.train(training)
            arguments = {"state": forward.weights.state(), "batch": micro_step, "knobs": knobs}
            forward.policy.program("a trial", score, self.devices).trace(arguments)
