"""Let the devices run batches of different shapes side by side, in one graph."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.batching.shapes import Shape
from fairseq_tpu.feeding.groups import Group, Turn


@dataclass
class Run:
    """What one run of a graph gets."""

    batches: list[Turn]
    """One for each branch."""
    branch: Tensor | None
    """With several, the one that each device takes."""
    replicas: Any
    """Those of this host."""

    def taken(self) -> list[int]:
        return [0] if self.branch is None else self.branch.unique().tolist()


class Branches:
    def __init__(self, fillers: Mapping[Shape, Turn] | None = None) -> None:
        """For each shape, largest first, a batch on the devices that stands in where a step has
        none. Without any, each turn is a run of its own."""
        self._fillers = dict(reversed(list((fillers or {}).items())))
        self._places = {shape: place for place, shape in enumerate(self._fillers)}

    def _together(self, group: Group) -> Iterator[list[int]]:
        """Turns of the same replicas and of different shapes, in which no device works twice."""
        turns: list[int] = []
        for turn, shape in enumerate(group.shapes):
            if turns and not all(
                {shape, group.shapes[other]} <= self._places.keys()
                and shape != group.shapes[other]
                and group.samples[turn].keys() == group.samples[other].keys()
                and set(group.busy[turn]).isdisjoint(group.busy[other])
                for other in turns
            ):
                yield turns
                turns = []
            turns.append(turn)
        if turns:
            yield turns

    def runs(self, group: Group, devices: int) -> Iterator[Run]:
        for turns in self._together(group):
            first, replicas = group.shapes[turns[0]], group.samples[turns[0]]
            if first not in self._places:
                yield Run([group.turns[turns[0]]], None, replicas)
                continue
            batches = self._fillers | {group.shapes[turn]: group.turns[turn] for turn in turns}
            # A device without examples has filler in every turn.
            branch = torch.full((devices,), self._places[first], dtype=torch.int32)
            for turn in turns:
                branch[group.busy[turn]] = self._places[group.shapes[turn]]
            yield Run(list(batches.values()), branch, replicas)
