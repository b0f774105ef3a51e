"""RoBERTa's and BERT's heads, on a fixed-size gather of the masked positions."""

import functools
from typing import Any

from fairseq.models.masked_lm import MaskedLMEncoder
from fairseq.models.roberta.model import RobertaLMHead
from torch import Tensor

from fairseq_tpu.modules.static_model import Allows, StaticModel, override
from fairseq_tpu.modules.transformer import Projection


def gather_places(features: Tensor, batch: dict[str, Tensor]) -> Tensor:
    features, places = features.flatten(end_dim=1), batch.get("masked_places")
    return features if places is None else features.index_select(0, places)


def _roberta_head(
    static: StaticModel, self: Any, features: Tensor, masked_tokens: None = None
) -> Projection:
    hidden = self.activation_fn(self.dense(gather_places(features, static.inputs)))
    return Projection(self.layer_norm(hidden), self.weight, self.bias)


def _bert(
    static: StaticModel,
    self: Any,
    src_tokens: Tensor,
    segment_labels: Tensor | None = None,
    **unused: Any,
) -> tuple[Projection, None]:
    layers, _ = self.sentence_encoder(src_tokens, segment_labels, last_state_only=True)
    features = gather_places(layers[-1].transpose(0, 1), static.inputs)
    hidden = self.layer_norm(self.activation_fn(self.lm_head_transform_weight(features)))
    table = self.sentence_encoder.embed_tokens if self.share_input_output_embed else self.embed_out
    return Projection(hidden, table.weight, self.lm_output_learned_bias), None


def gather_masked_places(static: StaticModel) -> None:
    if not (static.settings.masked_lm and static.allows(Allows.DEFERRED_LOGITS)):
        return
    for head in static.each(RobertaLMHead):
        override(head, "forward", functools.partial(_roberta_head, static))
    for encoder in static.each(MaskedLMEncoder):
        override(encoder, "forward", functools.partial(_bert, static))
