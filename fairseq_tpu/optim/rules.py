"""One update of each optimizer, with fairseq's arithmetic. Nothing here changes in place."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Slots = dict[str, Tensor]
"""One weight's optimizer state, under fairseq's keys."""
Picker = Callable[[Tensor], Tensor]
"""Takes a weight's own entry from a vector that has one for each weight."""
Updated = tuple[Tensor, Slots]
"""The new weight, and its new state."""


class Rule:
    slot_names: tuple[str, ...]
    """Of the state that has the weight's shape."""
    counts_steps = False
    """Whether fairseq stores `step` with each weight."""
    elementwise = True
    """Whether it can update a stack of weights as if that were one."""
    tensor_steps = False
    """Whether `step` is a tensor, as in torch's own optimizers."""
    spares_idle_slots = False
    """Whether `update` itself leaves the slots of a weight that is not active as they are."""

    def __init__(self, group: dict[str, Any], state: dict[Tensor, Any]) -> None:
        self.state = state
        self.group = group
        """The stock optimizer's parameter group, in which the scheduler sets the learning rate."""

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(self.slot_names, shape)

    @property
    def is_sparse(self) -> bool:
        """Whether a weight changes by its gradient times the learning rate, and by nothing else."""
        return False

    def rates(self) -> list[float]:
        """The numbers that change from one update to the next."""
        return [float(self.group["lr"])]

    def finish_update(self) -> None:
        """The host's share of an update."""

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        """Work out what all weights share. `steps` counts this update too."""
        self.lr = rates[0]

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        raise NotImplementedError

    def settings(self) -> dict[str, Any]:
        """What a graph freezes. A scheduler of the user's may change it all the same."""
        return {k: v for k, v in self.group.items() if k not in ("params", "lr", "lr_old")}

    def _with_decay(self, grad: Tensor, weight: Tensor) -> Tensor:
        decay = self.group["weight_decay"]
        return grad + weight * decay if decay else grad

    def _decayed(self, weight: Tensor) -> Tensor:
        decay = self.group["weight_decay"]
        return weight - weight * (decay * self.lr) if decay else weight


def _one_minus_power(base: float, exponents: Tensor) -> Tensor:
    # In fp32, 1 - 0.999**1 would lose half of its digits.
    return -torch.expm1(exponents * math.log(base)) if base else torch.ones_like(exponents)


class Adam(Rule):
    counts_steps = spares_idle_slots = True
    slot_names = ("exp_avg", "exp_avg_sq")

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        first, second = (_one_minus_power(beta, steps) for beta in self.group["betas"])
        self._step_sizes, self._active = self.lr * second.sqrt() / first, active

    def _moments(self, pick: Picker, grad: Tensor, slots: Slots) -> Slots:
        """The weight's step reads these, so the old ones can be overwritten without a copy."""
        beta1, beta2 = self.group["betas"]
        new = {
            "exp_avg": slots["exp_avg"] * beta1 + grad * (1 - beta1),
            "exp_avg_sq": slots["exp_avg_sq"] * beta2 + grad * grad * (1 - beta2),
        }
        return {name: torch.where(pick(self._active), new[name], slots[name]) for name in new}

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        new = self._moments(pick, grad, slots)
        change = new["exp_avg"] / (new["exp_avg_sq"].sqrt() + self.group["eps"])
        return self._decayed(weight) - pick(self._step_sizes) * change, new


class OnHost(Rule):
    """It only keeps the clipped gradient, for a step that the host makes."""

    counts_steps = spares_idle_slots = True
    slot_names = ("gradient",)

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        return weight, {"gradient": grad}


class Sgd(Rule):
    @property
    def is_sparse(self) -> bool:
        return not (self.group["momentum"] or self.group["weight_decay"])

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        return {"momentum_buffer": shape} if self.group["momentum"] else {}

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        grad = self._with_decay(grad, weight)
        if slots:
            grad = slots["momentum_buffer"] * self.group["momentum"] + grad
        return weight - self.lr * grad, dict.fromkeys(slots, grad)


class Nag(Rule):
    slot_names = ("momentum_buffer",)

    def rates(self) -> list[float]:
        lr = float(self.group["lr"])
        previous = self.group.get("lr_old", lr)
        return [lr, lr / previous if previous > 0 else lr]

    def finish_update(self) -> None:
        self.group["lr_old"] = self.group["lr"]

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        self._carried = rates[1] * self.group["momentum"]

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        descent = self.lr * grad
        velocity = slots["momentum_buffer"] * self._carried - descent
        change = velocity * self.group["momentum"] - descent
        return self._decayed(weight) + change, {"momentum_buffer": velocity}


def _rms(x: Tensor) -> Tensor:
    return (x * x).mean().sqrt()


class Adafactor(Rule):
    counts_steps = True
    elementwise = False

    def slot_shapes(self, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
        shapes = {} if self.group["beta1"] is None else {"exp_avg": shape}
        if len(shape) < 2:
            return {**shapes, "exp_avg_sq": shape}
        return {**shapes, "exp_avg_sq_row": shape[:-1], "exp_avg_sq_col": shape[:-2] + shape[-1:]}

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        self._one_minus_decay = torch.exp(steps.log() * self.group["decay_rate"])
        self._active = active

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        floor, least_scale = self.group["eps"]
        if self.group["scale_parameter"]:
            # fairseq writes the scaled rate back, so each weight scales the one before it.
            scaled = self.lr * _rms(weight).clamp(min=least_scale)
            self.lr = torch.where(pick(self._active), scaled, self.lr)
        one_minus_decay = pick(self._one_minus_decay)
        square = grad * grad + floor
        if grad.dim() < 2:
            seen = {"exp_avg_sq": square}
        else:
            seen = {"exp_avg_sq_row": square.mean(dim=-1), "exp_avg_sq_col": square.mean(dim=-2)}
        new = {
            name: slots[name] * (1 - one_minus_decay) + value * one_minus_decay
            for name, value in seen.items()
        }
        if grad.dim() < 2:
            change = grad * new["exp_avg_sq"].rsqrt()
        else:
            rows, columns = new.values()
            rows = rows / rows.mean(dim=-1, keepdim=True)
            change = grad * (rows.rsqrt().unsqueeze(-1) * columns.rsqrt().unsqueeze(-2))
        change = change / (_rms(change) / self.group["clip_threshold"]).clamp(min=1.0) * self.lr
        if (beta1 := self.group["beta1"]) is not None:
            change = new["exp_avg"] = slots["exp_avg"] * beta1 + change * (1 - beta1)
        return self._decayed(weight) - change, new


class Adamax(Rule):
    counts_steps = True
    slot_names = ("exp_avg", "exp_inf")

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        beta1 = self.group["betas"][0] if self.group["bias_correction"] else 0
        self._step_sizes = self.lr / _one_minus_power(beta1, steps)

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        beta1, beta2 = self.group["betas"]
        mean = slots["exp_avg"] * beta1 + grad * (1 - beta1)
        peak = torch.maximum(slots["exp_inf"] * beta2, grad.abs())
        change = pick(self._step_sizes) * (mean / (peak + self.group["eps"]))
        return self._decayed(weight) - change, {"exp_avg": mean, "exp_inf": peak}


class TorchAdam(Adam):
    """Its `eps` is added after the bias correction. AdamW is a subclass, with a setting."""

    tensor_steps = True

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        self._eps = self.group["eps"] * _one_minus_power(self.group["betas"][1], steps).sqrt()

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        if self.group.get("decoupled_weight_decay"):
            weight = self._decayed(weight)
        else:
            grad = self._with_decay(grad, weight)
        new = self._moments(pick, grad, slots)
        change = new["exp_avg"] / (new["exp_avg_sq"].sqrt() + pick(self._eps))
        return weight - pick(self._step_sizes) * change, new


class Adagrad(Rule):
    counts_steps = tensor_steps = True
    slot_names = ("sum",)

    def begin(self, rates: Tensor, steps: Tensor, active: Tensor) -> None:
        super().begin(rates, steps, active)
        self._step_sizes = self.lr / (1 + (steps - 1) * self.group["lr_decay"])

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        grad = self._with_decay(grad, weight)
        total = slots["sum"] + grad * grad
        change = pick(self._step_sizes) * (grad / (total.sqrt() + self.group["eps"]))
        return weight - change, {"sum": total}


class Adadelta(Rule):
    counts_steps = tensor_steps = True
    slot_names = ("square_avg", "acc_delta")

    def update(self, pick: Picker, weight: Tensor, grad: Tensor, slots: Slots) -> Updated:
        rho, eps, grad = self.group["rho"], self.group["eps"], self._with_decay(grad, weight)
        square = slots["square_avg"] * rho + grad * grad * (1 - rho)
        delta = (slots["acc_delta"] + eps).sqrt() / (square + eps).sqrt() * grad
        moved = slots["acc_delta"] * rho + delta * delta * (1 - rho)
        return weight - self.lr * delta, {"square_avg": square, "acc_delta": moved}
