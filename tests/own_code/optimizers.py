import torch
from fairseq.optim import LegacyFairseqOptimizer, register_optimizer
from fairseq.optim.sgd import SGD


@register_optimizer("two_groups")
class TwoGroups(LegacyFairseqOptimizer):
    """torch's AdamW, which spares vectors the decay."""

    def __init__(self, args, params):
        super().__init__(args)
        groups = [
            {"params": [x for x in params if x.dim() > 1], "weight_decay": 0.5},
            {"params": [x for x in params if x.dim() <= 1], "weight_decay": 0},
        ]
        self._optimizer = torch.optim.AdamW(groups, **self.optimizer_config)

    @property
    def optimizer_config(self):
        return {"lr": self.args.lr[0], "eps": 1e-5}


@register_optimizer("signed")
class Signed(SGD):
    def step(self, *args, **kwargs):
        for weight in self.params:
            weight.data -= self.get_lr() * weight.grad.sign()
