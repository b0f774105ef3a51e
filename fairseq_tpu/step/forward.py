"""One replica's forward pass, and the graph that validates with it."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.batching.deal import Layout, replicas_of_host
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.family import make_static
from fairseq_tpu.feeding.groups import Group, GroupMaker, Turn, unpack_counts
from fairseq_tpu.feeding.survey import Survey
from fairseq_tpu.job import XlaSettings
from fairseq_tpu.modules.static_model import Allows, Settings, StaticModel
from fairseq_tpu.options import PluginConfig
from fairseq_tpu.step.device_state import Weights
from fairseq_tpu.step.probe import probe
from fairseq_tpu.tasks.source import COUNTS
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.program import Policy

logger = logging.getLogger(__name__)

Work = tuple[bool, Survey, Layout]
"""Whether it trains, its data, and its shapes."""

KNOB = "knob."
"""Before the name of an input that is the same on every device."""


class Forward:
    def __init__(
        self,
        static: StaticModel,
        objective: Objective,
        weights: Weights,
        replicas: int,
        policy: Policy,
    ) -> None:
        self.static, self.objective, self.weights = static, objective, weights
        self.devices, self.replicas, self.policy = weights.devices, replicas, policy
        self.columns = tuple(dict.fromkeys((*objective.statistics, *COUNTS, "teraflops")))
        """What a tally holds for each replica."""
        self.num_updates = 0
        self._evaluate = policy.program("validation", self._trace_validation, self.devices)

    def upload(self, group: Group) -> Group:
        group.turns = [
            dict(zip(turn, self.devices.upload_rows(list(turn.values())), strict=True))
            for turn in group.turns
        ]
        return group

    def knobs(self, **others: np.ndarray) -> dict[str, Tensor]:
        values = {
            name: np.array([knob(self.num_updates)]) for name, knob in self.static.knobs.items()
        }
        values.update(others)
        tensors = [torch.from_numpy(value.astype(np.float32)) for value in values.values()]
        uploaded = self.devices.upload(tensors) if tensors else []
        return {KNOB + name: tensor for name, tensor in zip(values, uploaded, strict=True)}

    @contextlib.contextmanager
    def on_one_replica(
        self, state: list[Tensor], inputs: Turn, training: bool
    ) -> Iterator[tuple[list[Tensor], dict[str, Tensor]]]:
        """In a trace: give the model one replica's weights. Yields what trains, and the batch."""
        static, weights = self.static, self.weights
        in_tree = len(weights.trained) + len(weights.fixed)
        tensors = weights.whole_on_each_device(state[:in_tree])
        looked_up = weights.separate.look_up(state[in_tree:], inputs)
        trained = [
            x.requires_grad_(training)
            for x in (*tensors[: weights.stacks.count], *looked_up.values())
        ]
        batch = unpack_counts(
            {
                name.removeprefix(KNOB): self.devices.enter(tensor)
                if name.startswith(KNOB)
                else self.devices.enter(tensor, 0)[0]
                for name, tensor in inputs.items()
            }
        )
        batch |= looked_up
        if "gates" in batch:
            batch["gates"] = batch["gates"].index_select(0, batch["replica"][None])[0]
        static.root.train(training)
        static.root.set_num_updates(self.num_updates)
        with (
            static.given(weights.host_trained + weights.host_fixed, tensors, batch),
            torch.set_grad_enabled(training),
        ):
            yield trained, batch

    def score(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        # Our passes cast for themselves; autocast reaches the modules that they leave alone.
        self.static.flops = 0
        bf16 = self.static.settings.dtype == torch.bfloat16
        with torch.autocast("xla", torch.bfloat16, enabled=bf16, cache_enabled=False):
            scores = self.objective(self.static, batch)
        return {**batch, **scores, "teraflops": batch["real_share"] * (self.static.flops / 1e12)}

    def tally(self, scores: dict[str, Tensor]) -> Tensor:
        """In a trace: [1, replica, column], zero but for this device's replica."""
        row = torch.stack([scores[name].detach().float().reshape(()) for name in self.columns])
        replica = scores["replica"]
        own = torch.arange(self.replicas, dtype=replica.dtype, device=replica.device) == replica
        return torch.where(own[None, :, None], row, 0.0)

    def _trace_validation(self, state: list[Tensor], inputs: Turn) -> list[Tensor]:
        with self.on_one_replica(state, inputs, training=False) as (_, batch):
            scores = self.score(batch)
        devices = self.devices
        details = [devices.leave(scores[name][None]) for name in self.objective.details]
        return [devices.lay_out(devices.leave(self.tally(scores)).sum(dim=0)), *details]

    def start_evaluation(self, turn: Turn) -> list[Tensor]:
        return self._evaluate(self.weights.all(), {**turn, **self.knobs()})

    def evaluate(self, turn: Turn) -> tuple[np.ndarray, list[Tensor]]:
        """The tally, and the objective's details with a first axis of devices."""
        tally, *details = self.start_evaluation(turn)
        (values,) = self.devices.download([tally])
        return values.double().numpy(), [self.devices.download_rows(part) for part in details]

    def totals(self, tally: np.ndarray) -> dict[str, float]:
        return dict(zip(self.columns, tally.sum(axis=0).tolist(), strict=True))

    def logging_outputs(self, totals: dict[str, float]) -> list[dict[str, Any]]:
        """As from a stock criterion, with one entry per batch: some divide by their number."""
        sums = {name: totals[name] for name in self.objective.statistics}
        return [sums, *[{}] * (int(totals["batches"]) - 1)]


def _replay_policy(static: StaticModel, no_replay: bool) -> Policy:
    doubtful = static.against(Allows.REPLAY)
    if doubtful and not no_replay:
        logger.warning(
            "every update is traced anew, which is slower: %s may depend on Python values that a "
            "replayed graph would freeze",
            ", ".join(doubtful),
        )
    return Policy(replay=not (no_replay or doubtful))


def build_forward(
    model: Any,
    objective: Objective,
    work: list[Work],
    devices: Devices,
    settings: XlaSettings,
    options: PluginConfig,
    policy: Policy | None = None,
) -> Forward:
    """Rewrite the model, check the result against the original, and move it to the devices."""
    longest = max(max(shape.lengths) for *_, layout in work for shape in layout.shapes)
    dtype = torch.bfloat16 if settings.bf16 else torch.float32
    static = make_static(
        model, Settings(dtype, longest, options.pack, objective.masked_lm, settings.sparse_tables)
    )
    training, survey, layout = work[0]
    if survey.source.probed and not next(model.parameters()).is_meta:
        probe(model, objective, survey, options.pack, training)
    if settings.recompute and not static.recomputes:
        logger.warning("--checkpoint-activations has no effect on this model")
    policy = policy or _replay_policy(static, options.no_replay)
    static.separate.move_to(devices, options.tpu_model_parallel_group_len, policy)
    weights = Weights(static, devices, settings.shard_weights)
    return Forward(static, objective, weights, layout.replicas, policy)


def group_maker_for(devices: Devices, replicas: int, training: bool) -> GroupMaker:
    own = replicas_of_host(replicas, devices.count, devices.host, devices.hosts)
    return GroupMaker(own, padded=True, keep_samples=not training, alone=devices.hosts == 1)
