"""Cross-entropy over a vocabulary, without a scatter and without all the logits at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection
from fairseq_tpu.xla.tracing import barrier

LOGITS_AT_ONCE = 2**27
"""512 MiB in fp32. Up to this a batch's logits are one piece."""
_MOST_PIECES = 8
"""Each piece adds to the whole gradient of the projection, and to the compile time."""
MOST_WORDS_TO_GATHER = 81920
"""Up to this torch_xla gives a TPU a comparison for a gather. A real one needs more memory."""


@dataclass
class TokenLoss:
    loss: Tensor
    nll: Tensor
    """Per token; 0 where it does not count."""
    correct: Tensor


@dataclass
class RunningSums:
    """The gradients of an update's earlier batches. A loss that adds to one in place saves memory.

    The trainer offers them as the batch's `running_sums`.
    """

    offered: dict[int, Tensor] = field(default_factory=dict)
    """By a weight's id. The loss takes out the one that it includes in that weight's gradient."""
    taken_by: Any = None
    """That loss's `grad_fn`."""


def _hits(logits: Tensor, target: Tensor) -> Tensor:
    words = torch.arange(logits.size(-1), dtype=target.dtype, device=target.device)
    return target[:, None] == words


def _from_logits(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's logit for its target, and the sum of all its logits."""
    # The backward of a gather is a tokens-by-vocabulary scatter on a TPU.
    if logits.requires_grad or logits.size(-1) > MOST_WORDS_TO_GATHER:
        return torch.where(_hits(logits, target), logits, 0.0).sum(dim=-1), logits.sum(dim=-1)
    return logits.gather(1, target[:, None])[:, 0], logits.sum(dim=-1)


def _from_features(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor
) -> tuple[Tensor, Tensor]:
    """The same up to rounding, without two passes over the logits."""
    of_target = (x.float() * matrix.index_select(0, target).float()).sum(dim=-1)
    of_target = of_target.to(x.dtype).float()
    of_all = (x.float() * matrix.float().sum(dim=0)).sum(dim=-1)
    if bias is None:
        return of_target, of_all
    return of_target + bias.index_select(0, target), of_all + bias.sum()


def _score(
    logits: Tensor, target: Tensor, counted: Tensor, smoothing: float, sums: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The loss, each token's NLL, the hits, and the loss's gradient for the logits."""
    words, (of_target, of_all) = logits.size(-1), sums
    each_other = smoothing / (words - 1)
    on_target = 1 - smoothing - each_other
    top = logits.detach().amax(dim=-1)
    log_total = (logits - top[:, None]).exp().sum(dim=-1).log()
    nll = (log_total + (top - of_target)) * counted
    loss = nll.sum()
    wanted = _hits(logits, target).float()
    if smoothing:
        spread = (words * (log_total + top) - of_all) * counted
        loss = on_target * loss + each_other * spread.sum()
        wanted = wanted * on_target + each_other
    correct = ((logits.argmax(dim=-1) == target) * counted).sum()
    # Not written as above, or XLA would keep that difference of all logits in memory.
    probabilities = (logits + (-top)[:, None] - log_total[:, None]).exp()
    return loss, nll, correct, (probabilities - wanted) * counted[:, None]


class _ProjectedLoss(torch.autograd.Function):
    """Computes the gradients in the forward pass, so that no logits are kept."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        counted: Tensor,
        smoothing: float,
        dtype: torch.dtype,
        running_sum: Tensor | None,
        training: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        pieces = min(_MOST_PIECES, -(-len(features) * len(weight) // LOGITS_AT_ONCE))
        size = -(-len(features) // pieces)
        matrix = weight.to(dtype)
        known = _from_features(features.to(dtype), matrix, bias, target)
        sums: list[Tensor] = []
        nlls: list[Tensor] = []
        feature_grads: list[Tensor] = []
        for start in range(0, len(features), size):
            span = slice(start, start + size)
            x = features[span].to(dtype)
            if sums:
                # Without this XLA is free to compute every piece's logits first.
                x, nlls[-1], feature_grads[-1], *sums = barrier(
                    [x, nlls[-1], feature_grads[-1], *sums]
                )
            logits = (x @ matrix.t()).float()
            if bias is not None:
                logits = logits + bias
            # Validation may report each token's loss, which the same rounding keeps above 0.
            known_sums = (
                [x[span] for x in known] if training else _from_logits(logits, target[span])
            )
            loss, nll, correct, grad = _score(
                logits, target[span], counted[span], smoothing, known_sums
            )
            weight_grad = (grad.to(dtype).t() @ x).float()
            if running_sum is not None and not sums:
                # So the pieces add up in that sum's memory, not in a second matrix of its size.
                weight_grad = running_sum + weight_grad
            parts = [loss, correct, weight_grad, grad.sum(dim=0)]
            sums = [a + b for a, b in zip(sums, parts, strict=True)] if sums else parts
            nlls.append(nll)
            feature_grads.append((grad.to(dtype) @ matrix).to(features.dtype))
        loss, correct, weight_grad, bias_grad = sums
        ctx.grads = (torch.cat(feature_grads), weight_grad, None if bias is None else bias_grad)
        nll = torch.cat(nlls)
        ctx.mark_non_differentiable(nll, correct)
        return loss, nll, correct

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        grads = (None if g is None else (g * upstream[0]).to(g.dtype) for g in ctx.grads)
        return (*grads, *[None] * 6)


def token_loss(
    scores: Tensor | Projection,
    target: Tensor,
    counted: Tensor,
    smoothing: float,
    model: StaticModel,
) -> TokenLoss:
    """`scores` are logits or log-probabilities; `counted` says which targets count."""
    target, counted = target.flatten().int(), counted.flatten().float()
    if isinstance(scores, Projection):
        features = scores.features.flatten(end_dim=-2)
        model.count_products(features.numel() * len(scores.weight))
        arguments = (features, scores.weight, scores.bias, target, counted, smoothing)
        sums = model.inputs.get("running_sums") or RunningSums()
        running_sum = sums.offered.pop(id(scores.weight), None)
        how = (model.settings.dtype, running_sum, torch.is_grad_enabled())
        result = TokenLoss(*_ProjectedLoss.apply(*arguments, *how))
        if running_sum is not None:
            sums.taken_by = result.loss.grad_fn
        return result
    logits = scores.flatten(end_dim=-2).float()
    return TokenLoss(*_score(logits, target, counted, smoothing, _from_logits(logits, target))[:3])
