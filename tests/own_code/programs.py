"""A criterion that is composed of masks, selections, reductions and branches."""

import os

import torch
import torch.nn.functional as F
from fairseq.criterions import register_criterion

from .criteria import Config, WithTerm

MASKS = {
    "real": lambda target: target != 1,
    "padding": lambda target: target == 1,
    "thirds": lambda target: target % 3 == 0,
    "rare": lambda target: target % 50 == 9,
    "none": lambda target: target < 0,
}


def _written_back(x, target, mask):
    doubled = x.clone()
    doubled[mask()] = 2 * x[mask()]
    return doubled[mask()], target[mask()]


def _by_places(x, target, mask):
    places = mask().flatten().nonzero().squeeze(1)
    return x.flatten(0, 1).index_select(0, places), target.flatten()[places]


def _twice(x, target, mask):
    x, target = x[(mask := mask())], target[mask]
    return x[(even := target % 2 == 0)], target[even]


SELECTIONS = {
    "index": lambda x, target, mask: (x[(mask := mask())], target[mask]),
    "two masks": lambda x, target, mask: (x[mask(), :], target.masked_select(mask())),
    "where": lambda x, target, mask: (x[(places := torch.where(mask()))], target[places]),
    "written back": _written_back,
    "places": _by_places,
    "twice": _twice,
    "joined": lambda x, target, mask: (
        torch.cat([x[mask()], x[target == 2]]),
        torch.cat([target[mask()], target[target == 2]]),
    ),
}
STEPS = {
    "log": lambda x: x.square().add(0.1).log(),
    "softmax": lambda x: x.softmax(dim=-1),
    "across": lambda x: x.softmax(dim=0),
    "centred": lambda x: x - x.mean(dim=0),
    "norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "in place": lambda x: x.clone().masked_fill_(x > 0.3, 0),
    "column": lambda x: torch.cat([x[:, 1:], x.new_ones(x.size(0), 1)], dim=1),
    "running": lambda x: x.cumsum(0),
    "turned": lambda x: x.t().tanh().t(),
    "flipped": lambda x: x.flip(0),
    "sorted": lambda x: x.sort(dim=0).values,
    "pairs": lambda x: (x @ x.t()).tanh() @ x,
}
REDUCTIONS = {
    "sum": lambda x, target: x.sum(),
    "mean": lambda x, target: x.reshape(-1).mean(),
    "by length": lambda x, target: x.sum() / max(len(x), 1),
    "by count": lambda x, target: x.sum() / x.numel(),
    "entropy": lambda x, target: F.cross_entropy(x, target % 5, reduction="sum"),
    "mean entropy": lambda x, target: F.cross_entropy(x, target % 5, ignore_index=0),
    "squares": lambda x, target: F.mse_loss(x[:, 0], target / 400),
    "gathered": lambda x, target: x.gather(1, target[:, None] % 5).sum(),
    "soft maximum": lambda x, target: x.logsumexp(dim=0).exp().sum(),
    "products": lambda x, target: (x.t() @ x).sum(),
    "own word": lambda x, target: x[torch.arange(len(x)), target % 5].sum(),
    "from zero": lambda x, target: x.new_zeros(()) + x.sum(),
    "capped": lambda x, target: x[:12].sum(),
    "first": lambda x, target: x[:1].sum(),
    "spread": lambda x, target: x.std(),
}


def _if_any(mask, term):
    return term() if mask().any() else 0


def _unless_empty(mask, term):
    if mask().sum() == 0:
        return 0
    return term()


def _or_else(mask, term):
    return term() if mask().any() else 7.0


def _asserted(mask, term):
    assert not (mask() & ~mask()).any()
    return term()


BRANCHES = {
    "always": lambda mask, term: term(),
    "if any": _if_any,
    "unless empty": _unless_empty,
    "or else": _or_else,
    "asserted": _asserted,
    "if counted": lambda mask, term: term() if mask().sum().item() > 0 else 0,
    "if large": lambda mask, term: (
        term().clamp(max=1e4) if (mask().cumsum(1) > 90).any() else term()
    ),
    "if few": lambda mask, term: term() if mask().sum() < 9 else 0,
}


@register_criterion("composed", dataclass=Config)
class Composed(WithTerm):
    programs = [line.split(",") for line in os.environ.get("PROGRAMS", "").splitlines()]  # noqa: RUF012
    """Each names a branch, a mask, a selection, a reduction, and the steps before that."""

    def one(self, x, target, branch, mask, selection, reduction, *steps):
        def term():
            rows, words = SELECTIONS[selection](x, target, lambda: MASKS[mask](target))
            for step in steps:
                rows = STEPS[step](rows)
            return REDUCTIONS[reduction](rows, words)

        return BRANCHES[branch](lambda: MASKS[mask](target), term)

    def term(self, model, sample):
        x = model.decoder.embed_tokens(sample["target"]) + model.decoder.layer_norm.bias + 0.1
        return sum(self.one(x, sample["target"], *program) for program in self.programs)
