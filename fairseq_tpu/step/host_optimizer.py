"""An optimizer's or a task's own step. It may do anything, so it runs on the host."""

from collections.abc import Callable

from fairseq_tpu.optim.rules import Rule
from fairseq_tpu.step.device_state import OptimizerState, Weights


def step_on_host(
    weights: Weights, state: OptimizerState, rule: Rule, step: Callable[[], None]
) -> None:
    """`rule` is an `OnHost`, whose count for a weight goes up whenever that gets a gradient."""
    counts = [rule.state.get(weight, {}).get("step", 0) for weight in weights.host_trained]
    state.copy_to_host()
    weights.copy_to_host(everything=True)
    before = [x.detach().clone() for x in (*weights.host_trained, *weights.host_fixed)]
    for weight, count in zip(weights.host_trained, counts, strict=True):
        now = rule.state.get(weight, {})
        weight.grad = now.pop("gradient") if now.get("step", 0) > count else None
    if any(weight.grad is not None for weight in weights.host_trained):
        step()
        weights.take_from_host(before)
