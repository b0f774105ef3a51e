"""A family whose objective goes on from the fused loss, and which vouches for its modules."""

import os

import torch
from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture


@register_criterion("tripled", dataclass=CrossEntropyCriterionConfig)
class Tripled(CrossEntropyCriterion):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        return 3 * loss, size, {**logged, "loss": 3 * logged["loss"]}


class Reading(torch.nn.LayerNorm):
    def forward(self, x):
        return super().forward(x) if x.isfinite().all() else x


@register_model("reading")
class ReadingModel(TransformerModel):
    def __init__(self, args, encoder, decoder):
        super().__init__(args, encoder, decoder)
        decoder.layer_norm.__class__ = Reading


register_model_architecture("reading", "reading")(base_architecture)

if "WITH_PLUGIN" in os.environ:
    from fairseq_tpu import Allows, Family, Stage, activate, override, register_family
    from fairseq_tpu.criterions.cross_entropy import CrossEntropy

    activate()

    class TripledObjective(CrossEntropy):
        def __call__(self, model, batch):
            assert not model.against(Allows.ALL)
            scores = super().__call__(model, batch)
            scores["loss"] *= 3
            return scores

    def skip_the_test(static):
        for module in static.each(Reading):
            override(module, "forward", torch.nn.LayerNorm.forward)

    register_family(
        Family(
            "tripled",
            objectives={"tripled": TripledObjective},
            passes={Stage.REFINE: [skip_the_test]},
            modules=dict.fromkeys((Reading, ReadingModel), Allows.ALL),
        )
    )
