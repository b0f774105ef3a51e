import dataclasses
import itertools
import os

import numpy as np
from fairseq import metrics
from fairseq.tasks import register_task
from fairseq.tasks.audio_finetuning import AudioFinetuningConfig, AudioFinetuningTask
from fairseq.tasks.masked_lm import MaskedLMConfig, MaskedLMTask
from fairseq.tasks.translation import TranslationConfig, TranslationTask


@register_task("hooked", dataclass=TranslationConfig)
class Hooked(TranslationTask):
    def begin_epoch(self, epoch, model):
        model.encoder.layers.requires_grad_(epoch > 1)
        model.decoder.layers[0].fc2.bias.data.add_(0.1 * model.decoder.layer_norm.weight.cumsum(0))

    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        model.scale, criterion.eps = 0.8, 0.1 + 0.1 * (update_num > 1)
        result = super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)
        model.scale = 1.0
        return result

    def valid_step(self, sample, model, criterion):
        loss, size, logged = super().valid_step(sample, model, criterion)
        best = model(**sample["net_input"])[0].argmax(dim=-1)
        return loss, size, {**logged, "hits": (best == sample["target"]).sum().item()}

    def reduce_metrics(self, logging_outputs, criterion):
        super().reduce_metrics(logging_outputs, criterion)
        metrics.log_scalar_sum("hits", sum(logged.get("hits", 0) for logged in logging_outputs))


@register_task("weighted", dataclass=TranslationConfig)
class Weighted(TranslationTask):
    def load_dataset(self, split, **kwargs):
        super().load_dataset(split, **kwargs)
        stock = self.datasets[split].collater

        def collater(items):
            sample = stock(items)
            return sample and {**sample, "weights": 1.0 + sample["id"] % 3}

        self.datasets[split].collater = collater


@register_task("clips_gradients", dataclass=TranslationConfig)
class ClipsGradients(TranslationTask):
    def train_step(self, sample, model, *args, **kwargs):
        result = super().train_step(sample, model, *args, **kwargs)
        model.decoder.embed_tokens.weight.grad.clamp_(-1, 1)
        return result


@register_task("own_masked_lm", dataclass=MaskedLMConfig)
class OwnMaskedLm(MaskedLMTask):
    pass


@register_task("own_finetuning", dataclass=AudioFinetuningConfig)
class OwnFinetuning(AudioFinetuningTask):
    pass


@dataclasses.dataclass(slots=True)
class Weight:
    value: float = 1.0


@register_task("changes_values", dataclass=TranslationConfig)
class ChangesValues(TranslationTask):
    """Each value builds on its last, so a trial run that is not taken back would show too."""

    def __init__(self, *args):
        super().__init__(*args)
        self.word_weights, self.weight = np.full(8000, 1.5, np.float32), Weight(1.25)
        self.table, self.steps = dict.fromkeys(range(2000), 1.125), itertools.count()

    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        step = next(self.steps)
        self.word_weights += 0.3 * (step == 3)
        self.table[5] += 0.4 * (step == 4)
        self.weight.value += 0.7 * (step == 5)
        return super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)


@register_task("switches", dataclass=TranslationConfig)
class Switches(TranslationTask):
    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        weight = 7.0 * (3 <= update_num < 5)
        if os.environ["SWITCH"] == "tensor":
            criterion.tensor.fill_(weight)
        else:
            criterion.number = weight
        return super().train_step(sample, model, criterion, optimizer, update_num, ignore_grad)
