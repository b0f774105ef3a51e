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


class Damping(torch.optim.SGD):
    def step(self, closure=None):
        (group,) = self.param_groups
        for weight in (x for x in group["params"] if x.grad is not None):
            state = self.state[weight]
            state["sum"] = state.get("sum", 0.1) + weight.grad.norm().item()
            weight.data -= group["lr"] / state["sum"] * weight.grad


@register_optimizer("damped")
class Damped(SGD):
    def __init__(self, args, params):
        super().__init__(args, params)
        self._optimizer = Damping(params, **self.optimizer_config)


@register_optimizer("signed")
class Signed(SGD):
    def multiply_grads(self, factor):
        for weight in self.params:
            weight.grad.sign_()
