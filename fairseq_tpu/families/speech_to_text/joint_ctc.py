"""`label_smoothed_cross_entropy_with_ctc`: the decoder's loss, and CTC on the encoder's output."""

from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import LabelSmoothedCrossEntropy
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.ctc_loss import ctc_loss
from fairseq_tpu.modules.static_model import StaticModel


class WithCtc(LabelSmoothedCrossEntropy):
    stock_is_static = False

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if criterion.ctc_weight > 0 and getattr(model.encoder, "ctc_proj", None) is None:
            raise UsageError(
                f"--ctc-weight needs an encoder with a CTC layer, as s2t_transformer has, and "
                f"{type(model.encoder).__name__} has none"
            )
        self.statistics += ("ctc_loss",)

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        encoder, weight = model.root.encoder, self.criterion.ctc_weight
        outputs: list[Any] = []
        with encoder.register_forward_hook(lambda _, __, output: outputs.append(output)):
            scores = super().__call__(model, batch)
        if weight <= 0:
            return {**scores, "ctc_loss": torch.zeros_like(scores["loss"])}
        (x,), (padding,) = (outputs[0][name] for name in ("encoder_out", "encoder_padding_mask"))
        log_probs = encoder.ctc_proj(x.transpose(0, 1)).float().log_softmax(dim=-1)
        lengths = batch["target_lengths"]
        frames = (~padding).sum(dim=1).to(lengths.dtype)
        losses = ctc_loss(log_probs, batch["target"], frames, lengths, blank=0, zero_infinity=True)
        loss = weight * losses.sum()
        return {**scores, "loss": scores["loss"] + loss, "ctc_loss": loss}
