"""What wav2vec 2.0 and HuBERT share, to and from transformers: the encoder, and CTC's letters."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import transformers
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.bridge import Bridge, Incoming, Outgoing, Weights, fairseq_config
from fairseq_tpu.hub.table import ACTIVATIONS, Table, alike, within
from fairseq_tpu.hub.vocabulary_in import write_dictionary
from fairseq_tpu.saving.contents import plain_config

ENCODER = "encoder.pt"
_NEVER = -1e4
"""The bias of a special symbol that their alphabet lacks."""

_LAYER = {
    "self_attn": "attention",
    "self_attn_layer_norm": "layer_norm",
    "fc1": "feed_forward.intermediate_dense",
    "fc2": "feed_forward.output_dense",
    **alike("final_layer_norm"),
}
_CONVOLUTION = {"0": "conv", "2": "layer_norm", "2.1": "layer_norm"}
_POSITIONS = {
    "bias": "bias",
    "weight_g": "parametrizations.weight.original0",
    "weight_v": "parametrizations.weight.original1",
}
WEIGHTS = {
    **within("feature_extractor.conv_layers.*.", "feature_extractor.conv_layers.*.", _CONVOLUTION),
    "layer_norm": "feature_projection.layer_norm",
    "post_extract_proj": "feature_projection.projection",
    "mask_emb": "masked_spec_embed",
    **within("encoder.pos_conv.0.", "encoder.pos_conv_embed.conv.", _POSITIONS),
    **alike("encoder.layer_norm"),
    **within("encoder.layers.*.", "encoder.layers.*.", _LAYER),
}
OPTIONS: dict[str, Any] = {
    "encoder_layers": "num_hidden_layers",
    "encoder_embed_dim": "hidden_size",
    "encoder_ffn_embed_dim": "intermediate_size",
    "encoder_attention_heads": "num_attention_heads",
    "activation_fn": ("hidden_act", ACTIVATIONS),
    "extractor_mode": ("feat_extract_norm", {"default": "group", "layer_norm": "layer"}),
    "layer_norm_first": "do_stable_layer_norm",
    "conv_pos": "num_conv_pos_embeddings",
    "conv_pos_groups": "num_conv_pos_embedding_groups",
    "dropout": "hidden_dropout",
    "dropout_input": "feat_proj_dropout",
    "encoder_layerdrop": "layerdrop",
    **alike("conv_bias", "attention_dropout", "activation_dropout"),
}
OUR_DEFAULTS = {"pos_conv_depth": 1, "crop_seq_to_multiple": 1, "layer_type": "transformer"}
THEIR_DEFAULTS = {"layer_norm_eps": 1e-5, "feat_extract_activation": "gelu"}


def ctc_table(prefix: str, their_defaults: dict[str, Any], only_ours: tuple[str, ...]) -> Table:
    weights = within("w2v_encoder.w2v_model.", prefix, WEIGHTS) | {"w2v_encoder.proj": "lm_head"}
    spare = tuple(f"w2v_encoder.w2v_model.{name}" for name in ("mask_emb", *only_ours))
    return Table(weights, OPTIONS, OUR_DEFAULTS, THEIR_DEFAULTS | their_defaults, spare)


def some_sound(config: Any) -> Tensor:
    return torch.randn(1, 40 * config.inputs_to_logits_ratio + 400)


class Speech(Bridge):
    """Their encoder, without a head for letters."""

    prefix: str
    """Of the encoder's weights in their class."""
    arch: str

    def pretraining(self, job: Incoming) -> dict[str, Any]:
        """The task's options, and the model's beyond the table."""
        raise NotImplementedError

    def fine_tuning(self) -> dict[str, Any]:
        raise NotImplementedError

    def encoder_options(self, job: Incoming) -> dict[str, Any]:
        config, weights = job.config, job.weights
        if config.conv_dim[-1] == config.hidden_size:  # fairseq then has no projection.
            weight, bias = (
                weights.pop(f"{self.prefix}feature_projection.projection.{part}")
                for part in ("weight", "bias")
            )
            if bias.any() or not torch.equal(weight, torch.eye(len(weight))):
                raise UsageError(
                    "feature_projection.projection has no counterpart in fairseq where the last "
                    "conv_dim equals hidden_size"
                )
        try:
            extractor = transformers.Wav2Vec2FeatureExtractor.from_pretrained(job.name)
        except OSError:
            raise UsageError(
                f"{job.name} has no preprocessor_config.json, which says how its audio is scaled"
            ) from None
        layers = zip(config.conv_dim, config.conv_kernel, config.conv_stride, strict=True)
        return {
            "arch": self.arch,
            **self.table.our_options(config),
            "conv_feature_layers": str(list(layers)),
            "normalize": bool(extractor.do_normalize),
            "sample_rate": extractor.sampling_rate,
            **self.pretraining(job),
        }

    def bring_in(self, job: Incoming) -> Any:
        options, path = self.encoder_options(job), job.folder / "model.pt"
        audio = {name: options[name] for name in ("normalize", "sample_rate")}
        job.advise("to fine-tune it", {"w2v_path": path, **self.fine_tuning(), **audio})
        job.advise("to go on pretraining", {"finetune_from_model": path, **options})
        return fairseq_config(job.folder, options)

    def encoder_config(self, cfg: Any, encoder: Any, weights: Weights) -> dict[str, Any]:
        config = self.table.their_config(cfg, self.architecture)
        layers = [block[0] for block in encoder.feature_extractor.conv_layers]
        if encoder.post_extract_proj is None:
            name, width = f"{self.prefix}feature_projection.projection", layers[-1].out_channels
            weights |= {f"{name}.weight": torch.eye(width), f"{name}.bias": torch.zeros(width)}
        return config | {
            "conv_dim": [layer.out_channels for layer in layers],
            "conv_kernel": [layer.kernel_size[0] for layer in layers],
            "conv_stride": [layer.stride[0] for layer in layers],
        }

    def extractor(self, job: Outgoing, config: dict[str, Any]) -> Any:
        return transformers.Wav2Vec2FeatureExtractor(
            sampling_rate=job.cfg.task.sample_rate,
            do_normalize=bool(job.cfg.task.normalize),
            return_attention_mask=config["feat_extract_norm"] == "layer",
        )

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        config = self.encoder_config(job.cfg.model, job.model, weights)
        self.extractor(job, config).save_pretrained(folder)
        return config


class Ctc(Speech):
    """It goes before a subclass of `Speech`."""

    def _import_letters(self, job: Incoming) -> None:
        try:
            tokenizer = transformers.Wav2Vec2CTCTokenizer.from_pretrained(job.name)
        except (OSError, TypeError):
            raise UsageError(f"{job.name} has no vocab.json with its letters") from None
        size = job.config.vocab_size
        letters = {place: token for token, place in tokenizer.get_vocab().items() if place < size}
        letters[tokenizer.word_delimiter_token_id] = "|"
        # fairseq's blank is its first symbol, and theirs is the padding.
        order = [job.config.pad_token_id]
        for place in (tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id):
            order.append(place if place in letters and place not in order else None)
        own = [place for place in range(size) if place not in order]
        symbols = (letters.get(place, f"madeupword{place:04}") for place in own)
        write_dictionary(symbols, job.folder / "dict.ltr.txt")
        order += own
        for part, absent in (("weight", 0.0), ("bias", _NEVER)):
            rows = getattr(job.model.lm_head, part)
            spare = torch.full_like(rows[0], absent)
            rows.data = torch.stack([spare if n is None else rows.data[n] for n in order])
            job.weights[f"lm_head.{part}"] = rows.data
        if order != list(range(size)):
            print("the letters are renumbered, since fairseq has its blank and <unk> first")

    def bring_in(self, job: Incoming) -> Any:
        options = self.encoder_options(job)
        self._import_letters(job)
        own = self.fine_tuning() | {name: options[name] for name in ("normalize", "sample_rate")}
        own["w2v_path"] = job.folder / ENCODER
        job.advise("to fine-tune it", {"finetune_from_model": job.folder / "model.pt", **own})
        job.advise("to teach it another alphabet", own)
        cfg = fairseq_config(job.folder, own)
        encoder = plain_config(fairseq_config(job.folder, options))
        OmegaConf.set_struct(cfg.model, False)
        cfg.model.w2v_args = encoder | {"criterion": None, "lr_scheduler": None, "optimizer": None}
        return cfg

    def finish_import(self, job: Incoming, state: dict[str, Any], task: Any) -> None:
        """fairseq builds a new CTC model only around a file with an encoder."""
        state["task_state"] = {"target_dictionary": task.target_dictionary}
        model, prefix = state["cfg"]["model"], "w2v_encoder.w2v_model."
        encoder = {
            **{key: state[key] for key in ("args", "optimizer_history", "extra_state")},
            "cfg": (vars(model) if isinstance(model, Namespace) else model)["w2v_args"],
            "model": {k.removeprefix(prefix): x for k, x in state["model"].items() if prefix in k},
        }
        torch.save(encoder, job.folder / ENCODER)

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        cfg, letters = job.cfg.model, job.task.target_dictionary
        if getattr(cfg, "blank_weight", 0):
            raise UsageError(f"--blank-weight has no counterpart in {self.architecture}")
        inner = job.model.cfg.w2v_args.model
        config = self.encoder_config(inner, job.model.w2v_encoder.w2v_model, weights)
        symbols = ["<pad>", "<s>", *letters.symbols[2:]]
        (folder / "vocab.json").write_text(json.dumps({x: n for n, x in enumerate(symbols)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
        extractor = self.extractor(job, config)
        transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
        extractor.save_pretrained(folder)
        return config | {"vocab_size": len(symbols), "final_dropout": cfg.final_dropout}

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        sound = some_sound(theirs.config)
        mine = ours(source=sound, padding_mask=None)["encoder_out"].transpose(0, 1)
        its = theirs(sound).logits
        return mine.clamp(min=-100), its.clamp(min=-100)  # `_NEVER` must not set the scale.
