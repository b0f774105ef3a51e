"""The weights that have a row for each token, for another dictionary."""

import bisect
import random
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.table import listed
from fairseq_tpu.preparing.vocab.segmenters import NewPieces

_BY_TOKEN = re.compile(
    r"(embed_tokens|shared|output_projection|fc_out|lm_head)\.(weight|bias)$|embed_out$"
)


def _old_parts(piece: str, old: Mapping[str, int], joined: NewPieces) -> Iterator[str]:
    """The old pieces that it is made of. For a letter with an accent, that is the bare letter."""
    if piece in old:
        yield piece
    elif parts := joined.get(piece):
        for part in parts:
            yield from _old_parts(part, old, joined)
    else:
        yield from (x for x in unicodedata.normalize("NFD", piece) if x in old)


def relatives(
    pieces: Sequence[str], old: Mapping[str, int], joined: NewPieces, ordinary: Sequence[str]
) -> dict[str, list[str]]:
    """For each new piece, the old ones whose mean it starts as.

    A mean's logit is below the best of its members', so an untrained piece is never the likeliest.
    Members drawn from `ordinary` keep two pieces from starting alike.
    """
    rng, found, taken = random.Random(1), {}, set()
    for piece in pieces:
        found[piece] = members = sorted(_old_parts(piece, old, joined))
        while len(set(members)) < 2 or tuple(members) in taken:
            bisect.insort(members, rng.choice(ordinary))
        taken.add(tuple(members))
    return found


def resized(
    weights: Mapping[str, Tensor], size: int, members: Sequence[Sequence[int]]
) -> dict[str, Tensor]:
    """Each new row is the mean of its `members`, which are places among the `size` old rows."""
    named = [name for name in weights if _BY_TOKEN.search(name)]
    if misfits := [name for name in named if len(weights[name]) != size]:
        raise UsageError(f"{listed(misfits)} must have one row for each of the {size:,} tokens")
    # Any other weight with a row for each token fails to load afterwards, unless the size stays.
    as_long = (name for name, x in weights.items() if x.dim() and len(x) == size)
    others = [name for name in as_long if name not in named]
    if others and len(members) == size and list(members) != [[n] for n in range(size)]:
        raise UsageError(f"{listed(others)} may have a row for each token, and cannot be changed")
    firsts, made = torch.tensor([places[0] for places in members]), {}
    for name in named:
        # Tied weights stay one tensor, which a checkpoint stores once.
        if (old := weights[name]).data_ptr() not in made:
            made[old.data_ptr()] = new = old[firsts]
            for row, places in enumerate(members):
                if len(places) > 1:
                    new[row] = old[list(places)].mean(dim=0)
    return {**weights, **{name: made[weights[name].data_ptr()] for name in named}}
