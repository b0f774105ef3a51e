"""A way to see how a job is lowered, and a user's model with products that fairseq's lack."""

import os
import sys
from pathlib import Path

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture

import fairseq_tpu
from fairseq_tpu.xla.devices import Devices

fairseq_tpu.activate()


@register_model("products")
class ProductsModel(TransformerModel):
    def __init__(self, args, encoder, decoder):
        super().__init__(args, encoder, decoder)
        self.seed = torch.nn.Parameter(torch.randn(1, 4, 4, 4))
        self.widen = torch.nn.ConvTranspose2d(4, 4, 4, stride=2, padding=1, groups=2)
        self.narrow = torch.nn.Conv2d(4, 16, 2, stride=2)

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        features, extra = super().forward(
            src_tokens, src_lengths, prev_output_tokens, features_only=True
        )
        mixer = self.narrow(self.widen(self.seed)).reshape(16, 16)
        # For a TPU, torch_xla turns a small gather into comparisons.
        mixer = mixer.gather(1, torch.arange(15, -1, -1, device=mixer.device).expand(16, 16))
        return self.decoder.output_layer(torch.einsum("btc,cd->btd", features, mixer)), extra


register_model_architecture("products", "products")(base_architecture)

if "FIRST_GRAPH_TO" in os.environ:

    def write_and_exit(devices, composition):
        lowered = composition.jitted(devices.mesh).lower(*composition.argument_types(devices.mesh))
        Path(os.environ["FIRST_GRAPH_TO"]).write_text(lowered.as_text("hlo"))
        sys.exit(0)

    Devices.load = write_and_exit
