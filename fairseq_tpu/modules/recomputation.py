"""`--checkpoint-activations`: keep a layer's input, and run the layer again for its gradient."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fairseq_tpu.modules.static_model import StaticModel, override
from fairseq_tpu.user_code.places import Substitution, registered_places
from fairseq_tpu.xla import rng
from fairseq_tpu.xla.tracing import barrier


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[..., Tensor], inputs: int, *tensors: Tensor) -> Tensor:
        ctx.run, ctx.inputs = run, inputs
        ctx.save_for_backward(*tensors)
        return run(tensors, again=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Otherwise XLA would see the same work twice, and keep the first result after all.
        grad, *inputs = barrier([grad, *ctx.saved_tensors[: ctx.inputs]])
        leaves = [x.detach().requires_grad_() for x in (*inputs, *ctx.saved_tensors[ctx.inputs :])]
        with torch.enable_grad():
            output = ctx.run(leaves, again=True)
        return None, None, *torch.autograd.grad(output, leaves, grad, allow_unused=True)


def _recompute(static: StaticModel, layer: nn.Module) -> None:
    forward = layer.forward

    def recomputed(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        places = [n for n, x in enumerate(args) if n == 0 or getattr(x, "requires_grad", False)]
        weights = [weight for weight in layer.parameters() if weight.requires_grad]
        on_xla, autocast = args[0].device.type == "xla", torch.is_autocast_enabled("xla")
        stream = rng.new_stream() if on_xla else 0
        outputs = []

        def run(tensors: list[Tensor], again: bool) -> Tensor:
            arguments = list(args)
            for place, tensor in zip(places, tensors, strict=False):
                arguments[place] = tensor
            flops = static.flops
            with (
                rng.repeating(stream) if on_xla and again else contextlib.nullcontext(),
                static.rewriting() if again else contextlib.nullcontext(),
                Substitution(registered_places([layer]), weights, tensors[len(places) :]),
                torch.autocast("xla", torch.bfloat16, enabled=autocast, cache_enabled=False),
            ):
                outputs.append(forward(*arguments, **kwargs))
            # The first run has no gradient, so it counted a third of what the model asks for.
            static.flops = flops + (0 if again else 3 * (static.flops - flops))
            return outputs[-1][0] if isinstance(outputs[-1], tuple) else outputs[-1]

        x = _Recomputed.apply(run, len(places), *(args[n] for n in places), *weights)
        output = outputs.pop()
        return (x, *output[1:]) if isinstance(output, tuple) else x

    override(layer, "forward", recomputed)


def unwrap_layers(static: StaticModel) -> None:
    """fairseq's wrapper is bound to the original layer, and not to our copy."""
    static.recomputed = [x for x in static.root.modules() if "precheckpoint_forward" in vars(x)]
    for layer in static.recomputed:
        del vars(layer)["forward"], vars(layer)["precheckpoint_forward"]


def recompute_layers(static: StaticModel) -> None:
    for layer in static.recomputed:
        _recompute(static, layer)
