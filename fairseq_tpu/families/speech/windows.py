"""Cut a recording of any length at its pauses, holding little more than one piece in memory."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

_PAUSE_SECONDS = 0.5
"""Loudness is averaged over this, so that a pause wins over the silence before a plosive."""
_CONTEXT_SHARE = 16
"""A window has one part in this many of each neighbour."""
_NOTHING = np.zeros(0, np.float32)


@dataclass(frozen=True)
class Window:
    """What a model hears at once."""

    recording: int
    samples: np.ndarray
    frames: slice
    """Those of the model's output that count. The others are a neighbouring window's."""

    @property
    def is_whole(self) -> bool:
        return self.frames == slice(None)


def _quietest(samples: np.ndarray, first: int, last: int, hop: int, sample_rate: int) -> int:
    """The multiple of `hop` from `first` to `last` that lies deepest in a pause."""
    loudness = samples[: len(samples) // hop * hop].reshape(-1, hop).std(axis=1)
    reach = max(1, round(_PAUSE_SECONDS * sample_rate / hop / 2))
    weights = np.hanning(2 * reach + 2)[1:-1]
    around = np.convolve(np.pad(loudness, reach, "edge"), weights, "valid")
    # Of equally quiet places, the last makes the fewest pieces.
    places = np.arange(last // hop, (first - 1) // hop, -1)
    return int(places[around[places].argmin()]) * hop


def cut_at_pauses(
    blocks: Iterable[np.ndarray], longest: int, hop: int, sample_rate: int, whole: int = 0
) -> Iterator[np.ndarray]:
    """Pieces of between a quarter of `longest` and all of it, which begin at multiples of `hop`.

    A recording of at most `longest` or `whole` samples is one piece.
    """
    blocks, rest, uncut = iter(blocks), _NOTHING, max(longest, whole)
    shortest = longest // 4
    while True:
        parts, held = [rest], len(rest)
        while held <= uncut + shortest and (block := next(blocks, None)) is not None:
            parts.append(block)
            held += len(block)
        rest = np.concatenate(parts) if len(parts) > 1 else rest
        if held <= uncut:
            yield rest
            return
        last = min(longest, held - shortest)
        cut = _quietest(rest[: longest + shortest], longest // 2, last, hop, sample_rate)
        yield rest[:cut]
        rest, uncut = rest[cut:], longest


def overlapping_windows(
    recording: int, blocks: Iterable[np.ndarray], size: int, hop: int, sample_rate: int
) -> Iterator[Window]:
    """Their frames, one every `hop` samples, join up to exactly those of the whole recording."""
    context = size // _CONTEXT_SHARE // hop * hop
    pieces = cut_at_pauses(blocks, size - 2 * context, hop, sample_rate, whole=size)
    before = _NOTHING
    for piece, after in itertools.pairwise(itertools.chain(pieces, [_NOTHING])):
        start = len(before) // hop if len(before) else None
        stop = (len(before) + len(piece)) // hop if len(after) else None
        samples = np.concatenate([before, piece, after[:context]])
        yield Window(recording, samples, slice(start, stop))
        before = piece[-context:]
