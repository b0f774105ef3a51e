"""What the speech models share, to and from transformers: the encoder, and the head for CTC."""

from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from omegaconf import OmegaConf
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.hub_letters import export_letters, import_letters
from fairseq_tpu.hub.bridge import Bridge, Incoming, Outgoing, Weights, fairseq_config
from fairseq_tpu.hub.loading import post_process_of
from fairseq_tpu.hub.table import ACTIVATIONS, Table, alike, within
from fairseq_tpu.saving import dictionaries, storage
from fairseq_tpu.saving.contents import plain_config

ENCODER = "encoder.pt"
INNER = "w2v_encoder.w2v_model."
"""Where a CTC model has its encoder."""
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
    weights = within(INNER, prefix, WEIGHTS) | {"w2v_encoder.proj": "lm_head"}
    spare = tuple(INNER + name for name in ("mask_emb", *only_ours))
    return Table(weights, OPTIONS, OUR_DEFAULTS, THEIR_DEFAULTS | their_defaults, spare)


def encoder_cfg(job: Outgoing) -> Any:
    """HuBERT keeps none of its own, which would have the options that an old file lacks."""
    return getattr(job.model.w2v_encoder.w2v_model, "cfg", None) or job.model.cfg.w2v_args.model


def some_sound(config: Any) -> Tensor:
    return torch.randn(1, 40 * config.inputs_to_logits_ratio + 400)


class Speech(Bridge):
    """Their encoder, without a head for letters."""

    prefix: str
    """Of the encoder's weights in their class."""
    arch: str
    advice: Mapping[str, Any] = {}
    """Where the flags for further pretraining differ from the checkpoint's options."""

    def pretraining(self, job: Incoming) -> dict[str, Any]:
        """The task's options, and the model's beyond the table."""
        raise NotImplementedError

    def fine_tuning(self) -> dict[str, Any]:
        raise NotImplementedError

    def encoder_options(self, job: Incoming) -> dict[str, Any]:
        config, weights = job.config, job.weights
        if config.conv_dim[-1] == config.hidden_size:  # fairseq then has no projection.
            name = f"{self.prefix}feature_projection.projection"
            weight, bias = weights.pop(f"{name}.weight"), weights.pop(f"{name}.bias")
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
        job.advise("to go on pretraining", {"finetune_from_model": path, **options, **self.advice})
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
            sampling_rate=job.task.cfg.sample_rate,
            do_normalize=bool(job.task.cfg.normalize),
            return_attention_mask=config.get("feat_extract_norm") != "group",
        )

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        config = self.encoder_config(job.cfg.model, job.model, weights)
        self.extractor(job, config).save_pretrained(folder)
        return config


class Ctc(Speech):
    """It goes before a subclass of `Speech`."""

    def _import_letters(self, job: Incoming) -> str:
        """Returns the `--post-process` that spells them."""
        order, style = import_letters(job)
        for part, absent in (("weight", 0.0), ("bias", _NEVER)):
            rows = getattr(job.model.lm_head, part)
            spare = torch.full_like(rows[0], absent)
            rows.data = torch.stack([spare if n is None else rows.data[n] for n in order])
            job.weights[f"lm_head.{part}"] = rows.data
        if order != list(range(job.config.vocab_size)):
            print("the letters are renumbered, since fairseq has its blank and <unk> first")
        return style

    def bring_in(self, job: Incoming) -> Any:
        options = self.encoder_options(job)
        style = self._import_letters(job)
        audio = {name: options[name] for name in ("normalize", "sample_rate")}
        task_options = {**self.fine_tuning(), **audio, "w2v_path": job.folder / ENCODER}
        same = task_options | {"post_process": style}
        job.advise("to fine-tune it", {"finetune_from_model": job.folder / "model.pt", **same})
        job.advise("to teach it another alphabet", task_options)
        cfg = fairseq_config(job.folder, same)
        encoder = plain_config(fairseq_config(job.folder, options))
        OmegaConf.set_struct(cfg.model, False)
        cfg.model.w2v_args = encoder | {"criterion": None, "lr_scheduler": None, "optimizer": None}
        return cfg

    def finish_import(self, job: Incoming, state: dict[str, Any], task: Any) -> None:
        """fairseq builds a new CTC model only around a file with an encoder."""
        state["task_state"] = {"target_dictionary": task.target_dictionary}
        model = state["cfg"]["model"]
        encoder = {
            **{key: state[key] for key in ("args", "optimizer_history")},
            # It serves any alphabet.
            "extra_state": {k: x for k, x in state["extra_state"].items() if k != dictionaries.KEY},
            "cfg": (vars(model) if isinstance(model, Namespace) else model)["w2v_args"],
            "model": {k.removeprefix(INNER): x for k, x in state["model"].items() if INNER in k},
        }
        storage.save(str(job.folder / ENCODER), encoder)

    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        cfg, letters = job.cfg.model, job.task.target_dictionary
        if blank := getattr(cfg, "blank_weight", 0):  # It is added to the blank's score, or is it.
            weight, bias = (weights[f"lm_head.{part}"].clone() for part in ("weight", "bias"))
            weight[0] *= cfg.blank_mode == "add"
            bias[0] = bias[0] * (cfg.blank_mode == "add") + blank
            weights |= {"lm_head.weight": weight, "lm_head.bias": bias}
        config = self.encoder_config(encoder_cfg(job), job.model.w2v_encoder.w2v_model, weights)
        tokenizer = export_letters(letters, post_process_of(job.cfg), folder)
        extractor = self.extractor(job, config)
        transformers.Wav2Vec2Processor(extractor, tokenizer).save_pretrained(folder)
        extractor.save_pretrained(folder)
        return config | {"vocab_size": len(letters), "final_dropout": cfg.final_dropout}

    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        sound = some_sound(theirs.config)
        mine = ours.get_normalized_probs(ours(source=sound, padding_mask=None), log_probs=True)
        mine, its = mine.transpose(0, 1), theirs(sound).logits.log_softmax(dim=-1)
        return mine.clamp(min=-100), its.clamp(min=-100)  # `_NEVER` must not set the scale.
