"""CTC as one loop over the frames, so that its graph does not grow with them.

A path runs through the labels with a blank before, between and after them. The backward
recursion is the forward one on the mirrored problem, so both run as one batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from fairseq_tpu.modules.masks import below
from fairseq_tpu.xla.loop import accumulate

_IMPOSSIBLE = -1e30


def _shifted(x: Tensor, by: int, fill: float) -> Tensor:
    return F.pad(x, (by, 0), value=fill)[:, :-by]


def _step(paths: Tensor, leap_cost: Tensor, emitted: Tensor, real: Tensor) -> Tensor:
    ways = [paths, _shifted(paths, 1, _IMPOSSIBLE), _shifted(paths, 2, _IMPOSSIBLE) + leap_cost]
    best = torch.maximum(torch.maximum(ways[0], ways[1]), ways[2])
    stay, move, leap = ((way - best).exp() for way in ways)
    return torch.where(real, best + (stay + move + leap).log() + emitted, paths)


def _poison(log_probs: Tensor, possible: Tensor) -> Tensor:
    """Zero for each row, with an infinite gradient in those that are not `possible`."""
    first = log_probs[:, 0, 0]
    return (first - first.detach() + possible.float()).sqrt() * ~possible


def ctc_loss(
    log_probs: Tensor,
    labels: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    zero_infinity: bool,
) -> Tensor:
    """Each row's loss, from `log_probs` of [row, frame, letter] and padded `labels`."""
    rows, size = log_probs.shape[:2]
    blanks = torch.full_like(labels, blank)
    states = torch.cat([torch.stack([blanks, labels], dim=-1).flatten(1), blanks[:, :1]], dim=1)
    count = states.size(1)
    emitted = log_probs.gather(2, states.long()[:, None].expand(-1, size, -1)).transpose(0, 1)
    real = below(frames, size).t()[..., None]

    places = torch.arange(count, dtype=lengths.dtype, device=lengths.device)
    last = 2 * lengths[:, None]
    both_states = torch.cat([states, states.flip(1)])
    may_leap = (both_states != blank) & (both_states != _shifted(both_states, 2, blank))
    starts = torch.cat([torch.zeros_like(last), count - 1 - last])
    sequences = tuple(torch.cat([x, x.flip(0, 2)], dim=1) for x in (emitted.detach(), real))
    initial = torch.where(places == starts, 0.0, _IMPOSSIBLE)
    leap_cost = torch.where(may_leap, 0.0, _IMPOSSIBLE)
    paths = accumulate(_step, initial, sequences, leap_cost)
    forward, backward = paths[:, :rows], paths[:, rows:].flip(0, 2)

    ends = (places == last) | (places == last - 1)
    likelihood = torch.where(ends, forward[-1], _IMPOSSIBLE).logsumexp(dim=-1)
    possible = likelihood > _IMPOSSIBLE / 2
    visits = (forward + backward - emitted.detach() - likelihood[:, None]).exp()
    visits = torch.where(real & possible[:, None], visits, 0.0)
    # Zero in value, but its gradient is the loss's: minus each state's posterior at a frame.
    carrier = ((emitted.detach() - emitted) * visits).sum(dim=(0, 2))
    if not zero_infinity:
        # As in torch, the gradient of an infinite loss is not finite.
        carrier = carrier + _poison(log_probs, possible)
    return carrier + torch.where(possible, -likelihood, 0.0 if zero_infinity else float("inf"))
