"""A user dir with a criterion, a module in each layer, and a teacher that follows a weight."""

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture


@register_criterion("penalised", dataclass=CrossEntropyCriterionConfig)
class Penalised(CrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        output = model(**sample["net_input"])
        penalty = (output[0].square().mean(dim=-1) * sample["target"].ne(self.padding_idx)).sum()
        loss, size = self.compute_loss(model, output, sample)[0] + penalty, sample["ntokens"]
        logged = {"loss": loss.item(), "penalty": penalty.item(), "nsentences": len(output[0])}
        return loss, size, {**logged, "ntokens": size, "sample_size": size}


class Gated(torch.nn.Module):
    slope = 1.7

    def forward(self, x):
        return x * (self.slope * x).sigmoid()


@register_model("adapted")
class Adapted(TransformerModel):
    def __init__(self, args, encoder, decoder):
        super().__init__(args, encoder, decoder)
        for layer in (*encoder.layers, *decoder.layers):
            layer.activation_fn = Gated()
        self.register_buffer("teacher", torch.zeros_like(decoder.output_projection.weight))

    def set_num_updates(self, num_updates):
        super().set_num_updates(num_updates)
        self.teacher.lerp_(self.decoder.output_projection.weight.detach(), 0.01)


register_model_architecture("adapted", "adapted")(base_architecture)
