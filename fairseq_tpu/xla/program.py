"""A function of named, nested arrays that is traced once per shape and then replayed.

Tracing an update takes the host far longer than running it takes a TPU. The danger of replay is a
Python value frozen into the graph, so a function may say when its trace is outdated, and a fresh
trace checks the graph at growing intervals.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import jax
from jax.sharding import PartitionSpec
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.xla.composition import Composition
from fairseq_tpu.xla.devices import Devices, torch_dtype
from fairseq_tpu.xla.tracing import Guard, Trace, is_traced, tracing

logger = logging.getLogger(__name__)

Named = dict[str, Any]
"""By name: arrays, or lists, dicts and named tuples of them. A tensor on the host stands for an
array that is whole on each device."""
Function = Callable[..., Named]
"""It takes the arguments by name. What it returns besides tensors comes back with each replay."""

# The first run is the one on filler, before training.
_CHECKED_RUNS = frozenset(1 + 2 * 8**power for power in range(12))
_OFTEN = 5
_ARRAY = object()


@dataclass
class Policy:
    """What the programs of one job share."""

    replay: bool = True
    starting: bool = True
    """While this holds, a compile is expected."""
    keys: set[str] = field(default_factory=set)
    warned: bool = False

    def program(self, name: str, function: Function, devices: Devices) -> "Program":
        return Program(name, function, devices, self)

    def note_late(self, name: str, reason: str) -> None:
        if not self.starting and not self.warned:
            self.warned = True
            logger.warning(
                "unplanned compile of %s: %s. Further ones are counted in the final summary.",
                name,
                reason,
            )


@dataclass
class _Graph:
    composition: Composition
    guards: list[Guard]
    shapes: dict[str, list[int]]
    """Of the arguments, by their paths."""
    structure: Any
    leaves: list[Any]
    """Those of the outputs, with `_ARRAY` for each that is computed."""
    run: Any = None

    def outdated(self) -> str | None:
        return next(filter(None, (guard() for guard in self.guards)), None)

    def outputs(self, arrays: list[Any]) -> Named:
        computed = iter(arrays)
        overwritten, others = self.structure.unflatten(
            [next(computed) if leaf is _ARRAY else leaf for leaf in self.leaves]
        )
        return overwritten | others


def _spec_of(array: Any) -> PartitionSpec:
    return PartitionSpec() if isinstance(array, Tensor) else array.sharding.spec


class Program:
    def __init__(self, name: str, function: Function, devices: Devices, policy: Policy) -> None:
        self.name, self._function = name, function
        self._devices, self._policy = devices, policy
        self._graphs: dict[Hashable, _Graph] = {}
        self._runs: Counter[Hashable] = Counter()
        self._outdated_runs = 0
        self.rechecks = True
        """Whether fresh traces check the graphs now and then."""
        self.on_change: Callable[[bool], None] | None = None
        """Hears of a trace that a changed value has caused, or that has new operations, and which
        of the two. It may raise, and then the graph does not run."""

    def __call__(
        self,
        arguments: Named,
        donated: Named | None = None,
        seed: int = 0,
        variant: Hashable = None,
    ) -> Named:
        """The outputs with the names of `donated` overwrite those arguments.

        `variant` names whatever else the operations are meant to depend on.
        """
        arrays, structure = jax.tree.flatten((donated or {}, arguments))
        layouts = tuple((x.shape, getattr(x, "sharding", None) or x.dtype) for x in arrays)
        signature = variant, structure, layouts
        runs = self._runs[signature] = self._runs[signature] + 1
        graph = known = self._graphs.get(signature)
        outdated = self._outdated(known)
        is_due = outdated or not self._policy.replay or (self.rechecks and runs in _CHECKED_RUNS)
        if graph is None or is_due:
            graph = self.trace(arguments, donated)
            is_new = graph.composition.key not in self._policy.keys
            if known and not outdated and self._policy.replay:
                self._require_same(known, graph, runs)
            if is_new:
                self._policy.keys.add(graph.composition.key)
                reason = "a Python value changed its operations" if known else self._novelty(graph)
                self._policy.note_late(self.name, reason)
            graph.run = self._devices.load(graph.composition)
            self._graphs[signature] = graph
            changed = is_new or outdated or not self._policy.replay
            if changed and self.on_change and not self._policy.starting:
                self.on_change(is_new)
        return graph.outputs(graph.run(arrays, seed))

    def trace(self, arguments: Named, donated: Named | None = None) -> _Graph:
        """This compiles nothing."""
        trace, donated = Trace(self.name, self._devices.mesh.shape), donated or {}
        found, structure = jax.tree.flatten_with_path((donated, arguments))
        tensors = [trace.argument(x.shape, torch_dtype(x.dtype), _spec_of(x)) for _, x in found]
        overwritten, others = structure.unflatten(tensors)
        with tracing(trace):
            outputs = self._function(**overwritten, **others)
        overwriting = {name: outputs.pop(name) for name in donated}
        assert jax.tree.structure(overwriting) == jax.tree.structure(donated)
        leaves, of_outputs = jax.tree.flatten((overwriting, outputs))
        trace.finish(list(filter(is_traced, leaves)), len(jax.tree.leaves(donated)))
        shapes = {
            jax.tree_util.keystr(path[1:], simple=True, separator="."): [*x.shape]
            for path, x in found
        }
        leaves = [_ARRAY if is_traced(leaf) else leaf for leaf in leaves]
        return _Graph(trace.composition, trace.guards, shapes, of_outputs, leaves)

    def is_outdated(self) -> bool:
        return not self._policy.replay or any(x.outdated() for x in self._graphs.values())

    def _outdated(self, graph: _Graph | None) -> str | None:
        cause = graph.outdated() if graph else None
        if self._outdated_runs < _OFTEN and not self._policy.starting and self._policy.replay:
            self._outdated_runs = self._outdated_runs + 1 if cause else 0
            if self._outdated_runs == _OFTEN:
                logger.warning(
                    "every update is traced anew, which is slower: %s keeps changing, or cannot "
                    "be watched",
                    cause,
                )
        return cause

    def _require_same(self, known: _Graph, fresh: _Graph, runs: int) -> None:
        if difference := known.composition.difference(fresh.composition):
            raise UnsupportedError(
                f"a fresh trace of {self.name} differs from the replayed one: {difference}. Up to "
                f"{runs - 2} of its runs have used an outdated value. Go back to a checkpoint from "
                "before them, and add --no-replay."
            )

    def _novelty(self, graph: _Graph) -> str:
        changes = [
            [
                f"`{name}` has shape {shape}, not {other.shapes.get(name, [])}"
                for name, shape in graph.shapes.items()
                if other.shapes.get(name) != shape
            ]
            for other in self._graphs.values()
        ]
        fewest: list[str] = min(changes, key=len, default=[])
        return ", and ".join(fewest) or "it has not run before"
