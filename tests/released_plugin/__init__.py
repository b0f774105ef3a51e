"""A user dir that extends the plugin through the lists of release 6ee4ac3."""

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
    from fairseq_tpu.criterions.registry import OBJECTIVES
    from fairseq_tpu.modules.known import KNOWN

    import fairseq_tpu
    from fairseq_tpu.modules import passes
    from fairseq_tpu.modules.static_model import override

    fairseq_tpu.activate()

    class TripledObjective(OBJECTIVES["cross_entropy"]):
        def __call__(self, model, batch):
            assert not model.unknown
            scores = super().__call__(model, batch)
            scores["loss"] *= 3
            return scores

    def skip_the_test(static):
        for module in static.each(Reading):
            override(module, "forward", torch.nn.LayerNorm.forward)

    OBJECTIVES["tripled"] = TripledObjective
    KNOWN |= {Reading, ReadingModel}
    passes.PASSES += (skip_the_test,)
