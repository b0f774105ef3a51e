"""Let the devices run batches of different shapes side by side, in one graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.feeding.groups import Group, MicroBatch


@dataclass
class Run:
    """What one run of a graph gets."""

    batches: list[MicroBatch]
    """One for each branch."""
    branch: Tensor | None
    """With several, the one that each device takes."""
    replicas: Any
    """Those of this host."""

    def taken(self) -> list[int]:
        return [0] if self.branch is None else self.branch.unique().tolist()


class Branches:
    def __init__(self, fillers: Mapping[Shape, MicroBatch] | None = None) -> None:
        """For each shape, largest first, a batch on the devices that stands in where a step has
        none. Without any, each micro-step is a run of its own."""
        self._fillers = dict(reversed(list((fillers or {}).items())))
        self._places = {shape: place for place, shape in enumerate(self._fillers)}

    def _together(self, group: Group) -> Iterator[list[int]]:
        """Micro-steps of the same replicas and different shapes, where no device works twice."""
        micro_steps: list[int] = []
        for micro_step, shape in enumerate(group.shapes):
            if micro_steps and not all(
                {shape, group.shapes[other]} <= self._places.keys()
                and shape != group.shapes[other]
                and group.samples[micro_step].keys() == group.samples[other].keys()
                and set(group.busy[micro_step]).isdisjoint(group.busy[other])
                for other in micro_steps
            ):
                yield micro_steps
                micro_steps = []
            micro_steps.append(micro_step)
        if micro_steps:
            yield micro_steps

    def runs(self, group: Group, devices: int) -> Iterator[Run]:
        for micro_steps in self._together(group):
            first, replicas = group.shapes[micro_steps[0]], group.samples[micro_steps[0]]
            if first not in self._places:
                yield Run([group.micro_steps[micro_steps[0]]], None, replicas)
                continue
            batches = self._fillers | {
                group.shapes[micro_step]: group.micro_steps[micro_step]
                for micro_step in micro_steps
            }
            # A device without examples has filler in every micro-step.
            branch = torch.full((devices,), self._places[first], dtype=torch.int32)
            for micro_step in micro_steps:
                branch[group.busy[micro_step]] = self._places[group.shapes[micro_step]]
            yield Run(list(batches.values()), branch, replicas)
