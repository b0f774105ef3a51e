"""A user's own models and tasks, each with a habit that the plugin has to notice."""

import multiprocessing
import os
import resource
import signal

import torch
from fairseq.models import register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

import fairseq_tpu

fairseq_tpu.activate()

HABIT = os.environ.get("HABIT", "")


@register_model("habitual")
class HabitualModel(TransformerModel):
    updates = 0

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        if HABIT.startswith("wrong_"):
            model.decoder.layers[0].fc2.__class__ = WrongOnXla
        return model

    def set_num_updates(self, num_updates):
        self.updates = num_updates

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        features, extra = super().forward(
            src_tokens, src_lengths, prev_output_tokens, features_only=True
        )
        if HABIT == "anneals":
            features = features * (0.75 - 0.125 * self.updates)
        if HABIT == "branches" and self.updates >= 2:
            features = features.tanh()
        if HABIT == "sees_padding":
            features = features + features.mean(dim=1, keepdim=True)
        if (
            HABIT == "reads" or (HABIT == "reads_later" and self.updates >= 2)
        ) and features.sum() > 1e9:
            features = features * 2
        if HABIT == "falls_back":
            features = features + 0 * torch.unique(src_tokens).sum()
        if HABIT.startswith("nan_at_") and self.training:
            poisoned = str(self.updates + 1) in HABIT.split("_")
            features = features * (float("nan") if poisoned else 1.0001)
        return self.decoder.output_layer(features), extra


class WrongOnXla(torch.nn.Linear):
    def forward(self, x):
        if x.is_xla and HABIT == "wrong_gradient":
            x = x + 0.5 * (x - x.detach())
        return super().forward(x) * (1.5 if x.is_xla and HABIT == "wrong_output" else 1.0)


register_model_architecture("habitual", "habitual")(base_architecture)

if HABIT == "wrong_convolution":
    from fairseq_tpu.modules import precision

    def convolve(static, self, x, right=precision._convolve):
        return right(static, self, x) * (1.5 if x.is_xla and self.stride == (16,) else 1.0)

    precision._convolve = convolve

if os.environ.get("VOUCH"):
    modules = {HabitualModel: fairseq_tpu.Allows.ALL}
    fairseq_tpu.register_family(fairseq_tpu.Family("habitual", modules=modules))


@register_task("failing_data", dataclass=TranslationConfig)
class FailingDataTask(TranslationTask):
    def load_dataset(self, split, **kwargs):
        super().load_dataset(split, **kwargs)
        collater = self.datasets[split].collater

        def failing(items):
            in_a_worker = multiprocessing.current_process().name == "data worker"
            if in_a_worker and any(item["id"] == 77 for item in items):
                raise LookupError("example 77 is unreadable")
            return collater(items)

        self.datasets[split].collater = failing


if "MOST_BYTES" in os.environ:
    # A full disk, but for the error's number.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["MOST_BYTES"]),) * 2)
