"""A translation Transformer with sinusoidal positions, to transformers."""

from typing import Any

from fairseq.models.transformer import TransformerModel, TransformerModelBase
from fairseq.modules import SinusoidalPositionalEmbedding

from fairseq_tpu.hub.bridge import Outgoing, Weights
from fairseq_tpu.hub.encoder_decoder import OPTIONS, SIDES, WEIGHTS, EncoderDecoder, layout
from fairseq_tpu.hub.table import Table


class PreNorm(EncoderDecoder):
    architecture = "M2M100ForConditionalGeneration"
    table = Table(
        WEIGHTS | {"decoder.output_projection": "lm_head"}, OPTIONS, layout(True, learned=False)
    )
    imports = False

    def fits(self, job: Outgoing) -> bool:
        model = job.model
        return type(model) in (TransformerModel, TransformerModelBase) and self.has_layout(model)


class PostNorm(PreNorm):
    architecture = "FSMTForConditionalGeneration"
    table = Table(WEIGHTS, OPTIONS, layout(False, learned=False))

    def describe(self, job: Outgoing, weights: Weights) -> dict[str, Any]:
        ours, task = job.model, job.cfg.task
        rows, width = max(ours.max_positions()) + 2, ours.cfg.encoder.embed_dim
        for side in SIDES:
            sines = SinusoidalPositionalEmbedding.get_embedding(
                rows, width, ours.encoder.padding_idx
            )
            weights[f"model.{side}.embed_positions.weight"] = sines
        return {
            "langs": [getattr(task, f"{side}_lang", None) or side for side in ("source", "target")],
            "src_vocab_size": len(ours.encoder.dictionary),
            "tgt_vocab_size": len(ours.decoder.dictionary),
            "tie_word_embeddings": bool(ours.cfg.share_all_embeddings),
        }


BRIDGES = [PreNorm(), PostNorm()]
