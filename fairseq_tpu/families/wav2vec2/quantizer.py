"""The Gumbel quantiser, with its perplexities over the frames that count."""

from typing import Any

import torch
from fairseq.models.wav2vec import Wav2Vec2Model
from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.modules.static_model import Allows, StaticModel


def prepare(static: StaticModel) -> None:
    (model,) = static.each(Wav2Vec2Model, exact=False)
    if model.input_quantizer is not None:
        raise UnsupportedError("--tpu does not support --quantize-input; drop the flag")
    if (quantizer := model.quantizer) is None:
        return

    def temperature(num_updates: int) -> float:
        quantizer.set_num_updates(num_updates)
        return quantizer.curr_temp

    static.knobs["temp"] = temperature
    static.verdicts[quantizer] = Allows.ALL  # Its forward never runs.


def look_up(quantizer: Any, choices: Tensor) -> Tensor:
    """From weights of [..., group, entry] to the groups' vectors side by side."""
    entries = quantizer.vars.view(quantizer.groups, quantizer.num_vars, -1)
    return torch.einsum("...ge,ged->...gd", choices, entries).flatten(-2)


def one_hot(codes: Tensor, size: int) -> Tensor:
    return (codes[..., None] == torch.arange(size, dtype=codes.dtype, device=codes.device)).float()


def _perplexity(choices: Tensor, counted: Tensor) -> Tensor:
    mean = (choices * counted[..., None, None]).sum(dim=(0, 1)) / counted.sum().clamp(min=1)
    return (-(mean * (mean + 1e-7).log()).sum(dim=-1)).exp().sum()


def quantize(
    quantizer: Any, features: Tensor, counted: Tensor, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The vectors, their codes as [row, frame, group], and the statistics that fairseq logs."""
    size = quantizer.num_vars
    logits = quantizer.weight_proj(features).float().unflatten(-1, (quantizer.groups, size))
    codes = logits.argmax(dim=-1).int()
    choices = one_hot(codes, size)
    statistics = {
        "prob_perplexity": _perplexity(logits.softmax(dim=-1), counted.float()),
        "code_perplexity": _perplexity(choices, counted.float()),
        "temp": batch["temp"][0],
        "num_vars": size * quantizer.groups,
    }
    if quantizer.training:
        noise = batch.get("gumbel_noise")
        if noise is None:
            noise = -(-torch.rand_like(logits).clamp(1e-20, 1 - 1e-7).log()).log()
        soft = ((logits + noise) / batch["temp"]).softmax(dim=-1)
        codes = soft.argmax(dim=-1).int()
        choices = one_hot(codes, size) + (soft - soft.detach())
    return look_up(quantizer, choices), codes, statistics
