"""A function of tensors that is traced once per shape and then replayed.

Tracing an update takes the host far longer than running it takes a TPU. The danger of replay is a
Python value frozen into the graph, so a function may say when its trace is outdated, and a fresh
trace checks the graph at growing intervals.
"""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.tracing import Graph, HostReadError, compile_graph, trace

logger = logging.getLogger(__name__)


class Traced(list[Tensor]):
    """A function may return its outputs as this, to say more about the trace."""

    def __init__(
        self, outputs: Sequence[Tensor], note: Any, outdated: Callable[[], str | None] | None
    ) -> None:
        """`note` stays with the graph. `outdated` names a Python value that has changed since."""
        super().__init__(outputs)
        self.note, self.outdated = note, outdated


Function = Callable[[list[Tensor], dict[str, Tensor]], list[Tensor]]
Signature = tuple[Hashable, tuple[tuple[str, tuple[int, ...]], ...]]

# The first run is the one on filler, before training.
_CHECKED_RUNS = frozenset(1 + 2 * 8**power for power in range(12))
_OFTEN = 5


@dataclass
class Policy:
    """What the programs of one job share."""

    replay: bool = True
    starting: bool = True
    """While this holds, a compile is expected."""
    allow_reads: bool = False
    keys: set[bytes] = field(default_factory=set)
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


class Program:
    def __init__(self, name: str, function: Function, devices: Devices, policy: Policy) -> None:
        self.name, self.function = name, function
        self._devices, self._policy = devices, policy
        self._graphs: dict[Signature, Graph] = {}
        self._runs: Counter[Signature] = Counter()
        self._said: dict[Signature, Traced] = {}
        self._outdated_runs = 0
        self.rechecks = True
        """Whether fresh traces check the graphs now and then."""
        self.note: Any = None
        """That of the graph which has run last."""
        self.on_change: Callable[[bool], None] | None = None
        """Hears of a trace that a changed value has caused, or that has new operations, and which
        of the two. It may raise, and then the graph does not run."""

    def __call__(
        self,
        kept: list[Tensor],
        inputs: dict[str, Tensor],
        used_up: Sequence[Tensor] = (),
        seed: int = 0,
        variant: Hashable = None,
    ) -> list[Tensor]:
        """Run the function on `[*kept, *used_up]` and `inputs`. Its outputs overwrite `used_up`.

        `variant` names whatever else its operations are meant to depend on.
        """
        state = [*kept, *used_up]
        signature = (variant, tuple((name, tuple(x.shape)) for name, x in inputs.items()))
        arguments = [*state, *inputs.values()]
        self._runs[signature] += 1
        known = self._graphs.get(signature)
        outdated = self._outdated(signature)
        if (
            not (known and self._policy.replay)
            or outdated
            or (self.rechecks and self._runs[signature] in _CHECKED_RUNS)
        ):
            outputs = self._trace(state, inputs)
            fresh = compile_graph(self._devices, list(outputs), arguments, used_up)
            notes = (getattr(outputs, name, None) for name in ("note", "outdated"))
            self._said[signature] = Traced([], *notes)
            del outputs
            is_new = fresh.key not in self._policy.keys
            self._compare(signature, known, fresh, outdated)
            self._graphs[signature] = fresh
            changed = is_new or outdated or not self._policy.replay
            if changed and self.on_change and not self._policy.starting:
                self.on_change(is_new)
        self.note = self._said[signature].note
        return self._graphs[signature].run(self._devices, arguments, seed)

    def is_outdated(self) -> bool:
        causes = (said.outdated() for said in self._said.values() if said.outdated)
        return not self._policy.replay or any(causes)

    def _outdated(self, signature: Signature) -> str | None:
        said = self._said.get(signature)
        cause = said.outdated() if said is not None and said.outdated else None
        if self._outdated_runs < _OFTEN and not self._policy.starting and self._policy.replay:
            self._outdated_runs = self._outdated_runs + 1 if cause else 0
            if self._outdated_runs == _OFTEN:
                logger.warning(
                    "every update is traced anew, which is slower: %s keeps changing, or cannot "
                    "be watched",
                    cause,
                )
        return cause

    def _trace(self, state: list[Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
        try:
            return trace(lambda: self.function(state, inputs), self._policy.allow_reads)
        except HostReadError as error:
            # Several replicas have no one value to read. A single one is slow, but can go on.
            if self._policy.starting or self._devices.count > 1:
                raise
            self._policy.note_late(self.name, f"{error.line} read a value")
            self._policy.allow_reads, self._policy.replay = True, False
            return self._trace(state, inputs)

    def _compare(
        self, signature: Signature, known: Graph | None, fresh: Graph, outdated: str | None
    ) -> None:
        difference = known and not outdated and known.difference(fresh)
        if difference and self._policy.replay:
            raise UnsupportedError(
                f"a fresh trace of {self.name} differs from the replayed one: {difference}. Up to "
                f"{self._runs[signature] - 2} of its runs have used an outdated value. Go back to "
                "a checkpoint from before them, and add --no-replay."
            )
        if fresh.key not in self._policy.keys:
            self._policy.keys.add(fresh.key)
            reason = "a Python value changed its operations" if known else self._novelty(signature)
            self._policy.note_late(self.name, reason)

    def _novelty(self, signature: Signature) -> str:
        shapes = dict(signature[1])
        changes = [
            [
                f"`{name}` has shape {list(shape)}, not {list(dict(others).get(name, ()))}"
                for name, shape in shapes.items()
                if dict(others).get(name) != shape
            ]
            for _, others in self._graphs
        ]
        nearest = sorted(changes, key=len)[0] if changes else []
        return ", and ".join(nearest) or "it has not run before"
