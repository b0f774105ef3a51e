import copy
import os
import random

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from torch import nn

PARTS = os.environ.get("PARTS", "").split()


class Adapter(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.strength = linear, 0.5
        self.side = nn.Sequential(nn.Linear(linear.out_features, linear.out_features), nn.SiLU())

    def forward(self, x):
        x = self.linear(x)
        return x + self.strength * self.side(x)


class Normed(nn.Module):
    """One norm over [row, channel, place], and one over [place and row, channel]."""

    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.BatchNorm1d(width), nn.BatchNorm1d(width, momentum=None)

    def forward(self, x):
        x = self.first(x.permute(1, 2, 0)).permute(2, 0, 1).tanh()
        return self.second(x.flatten(end_dim=1)).view_as(x)


@register_model("own")
class OwnModel(TransformerModel):
    scale, told = 1.0, 0

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        layer = model.decoder.layers[0]
        model.register_buffer("teacher", torch.zeros(len(task.target_dictionary)))
        if "adapter" in PARTS:
            layer.self_attn.out_proj = Adapter(layer.self_attn.out_proj)
            layer.self_attn.skip_embed_dim_check = False
            layer.self_attn.onnx_trace = True  # Or stock would take torch's fused path.
        if "batch_norm" in PARTS:
            model.decoder.layer_norm = nn.Identity()
            layer.final_layer_norm = Normed(layer.embed_dim)
        for name, weight in model.named_parameters():
            weight.param_group = "default" if "decoder" in name else "encoder"
        return model

    def set_num_updates(self, num_updates):
        super().set_num_updates(num_updates)
        if "switch" in PARTS and num_updates >= 2:
            self.scale = 0.6
        if num_updates <= self.told:
            return
        self.told, column = num_updates, self.decoder.embed_tokens.weight.data[:, 0]
        if "teacher" in PARTS:
            self.teacher = 0.5 * self.teacher + 10 * column
        if "clamp" in PARTS:
            self.decoder.layers[0].fc1.weight.data.clamp_(-0.1, 0.1)
        first, second = self.decoder.layers[0].fc2.bias, self.encoder.layers[0].fc2.bias
        if "swap" in PARTS:
            first.data, second.data = second.data, first.data
        if "snapshot" in PARTS and num_updates == 1:
            vars(self)["kept"] = copy.deepcopy(self.decoder.layers[0].fc1)
        if "snapshot" in PARTS and num_updates == 2:
            self.decoder.layers[0].fc1.reset_parameters()
            self.decoder.layers[0].fc1.load_state_dict(self.kept.state_dict())
        if "noise" in PARTS:
            self.teacher.copy_(self.teacher.roll(1))
            self.teacher[0] = torch.randn_like(self.teacher)[0]
        if "reads" in PARTS:
            self.teacher.add_(column / column.norm().item())

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        scores, extra = super().forward(src_tokens, src_lengths, prev_output_tokens)
        if "coin" in PARTS and self.training:
            scores = scores * random.uniform(0.5, 0.9)
        if "torch_coin" in PARTS and self.training:
            scores = scores * (0.5 + torch.rand(1).item())
        if "constants" in PARTS:
            pair = torch.tensor([0.3, 0.7], device=scores.device)
            scores = scores * (1 + (scores[..., [4, 5]].tanh() * pair).sum(-1, keepdim=True))
        return self.scale * 1.1 * scores + self.teacher, extra


register_model_architecture("own", "own")(base_architecture)
