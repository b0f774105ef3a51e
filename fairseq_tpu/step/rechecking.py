"""Probe again when a user's hooks may have switched a term on, since it may count padding.

That is when a graph has new operations, or a number has left the range that was probed by a factor
of two. For all that this cannot see, the 1st, 2nd, 4th, ... change of any value is probed too.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.user_code.guards import magnitudes


class LayoutChanged(UnsupportedError):
    """The step has to be laid out again. That is too late once one of its micro-steps has run."""


def _by_place(tensors: Mapping[int, Tensor]) -> dict[Any, float]:
    return {(n, place): x for n in tensors for place, x in enumerate(magnitudes(tensors[n]))}


class Recheck:
    def __init__(self, forward: Forward, choose_again: Callable[[], bool]) -> None:
        """`choose_again` returns whether the layout has changed."""
        self._forward, self._choose_again = forward, choose_again
        self._changes, self._counted_at = 0, -1
        self._seen: list[Any] = list(forward.weights.fixed[0])
        self._probed: dict[Any, tuple[float, float]] = {}
        """The least and the greatest magnitude of each number."""
        self._note_probed()

    def _note_probed(self) -> None:
        of_tensors = _by_place(dict(enumerate(self._forward.weights.host_fixed)))
        self._with_zeros = {key[0] for key, x in of_tensors.items() if not x}
        for key, x in {**self._forward.magnitudes, **of_tensors}.items():
            least, greatest = self._probed.get(key, (x, x))
            self._probed[key] = min(least, x), max(greatest, x)

    def _is_due(self, now: Mapping[Any, float]) -> bool:
        is_another = self._counted_at != self._forward.num_updates
        self._changes, self._counted_at = self._changes + is_another, self._forward.num_updates
        ranges = ((x, *self._probed.get(key, (0, 0))) for key, x in now.items())
        return (is_another and self._changes.bit_count() == 1) or any(
            2 * x < least or x > 2 * greatest for x, least, greatest in ranges
        )

    def _probe(self) -> bool:
        self._forward.weights.copy_fixed_to_host()
        self._note_probed()
        return self._choose_again()

    def before_step(self) -> None:
        """Once the hooks have run. Devices wait for a read, so only tensors with zeros get one."""
        weights = self._forward.weights
        now, before = weights.fixed[0], self._seen
        if not (changed := [n for n, tensor in enumerate(now) if tensor is not before[n]]):
            return
        self._seen, watched = list(now), [n for n in changed if n in self._with_zeros]
        values = weights.devices.download([now[n] for n in watched]) if watched else []
        if self._is_due(_by_place(dict(zip(watched, values, strict=True)))):
            self._probe()

    def after_trace(self, has_new_operations: bool) -> None:
        """Before the graph runs."""
        if (self._is_due(self._forward.magnitudes) or has_new_operations) and self._probe():
            raise LayoutChanged("a term that counts padding has come on in the middle of a step")
