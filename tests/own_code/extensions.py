"""What public extensions of fairseq do: other batches, steps, teachers and speech models."""

import argparse
import copy
import math

import numpy as np
import torch
import torch.nn.functional as F
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.data import BaseWrapperDataset, FairseqDataset, data_utils, iterators
from fairseq.data.data_utils import compute_mask_indices
from fairseq.dataclass import FairseqDataclass
from fairseq.models import BaseFairseqModel, register_model, register_model_architecture
from fairseq.models.transformer import TransformerModel, base_architecture
from fairseq.models.wav2vec import Wav2Vec2Config, Wav2Vec2CtcConfig, Wav2Vec2Model, Wav2VecCtc
from fairseq.tasks import FairseqTask, register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from torch import nn

from .criteria import Config, WithTerm


class Tagged(BaseWrapperDataset):
    def collater(self, items):
        longer = [{**x, "source": F.pad(x["source"], (9, 0), value=5)} for x in items]
        return self.dataset.collater(longer)


@register_task("two_backwards", dataclass=TranslationConfig)
class TwoBackwards(TranslationTask):
    """Its batches are longer than `size` says, too."""

    def load_dataset(self, split, **kwargs):
        super().load_dataset(split, **kwargs)
        self.datasets[split] = Tagged(self.datasets[split])

    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        model.train()
        model.set_num_updates(update_num)
        loss, size, logged = criterion(model, sample)
        optimizer.backward(loss)
        if update_num >= 3:
            sample["net_input"]["src_tokens"] = sample["target"]
            (0.4 * criterion(model, sample)[0]).backward()
        return loss.item(), size, logged


@register_model("taught")
class Taught(TransformerModel):
    @classmethod
    def add_args(cls, parser):
        super().add_args(parser)
        parser.add_argument("--parity", dest="strength", type=float)

    def set_num_updates(self, num_updates):
        student = self.encoder.layers[0].final_layer_norm
        if not hasattr(self, "teachers"):
            self.teachers = [copy.deepcopy(student).requires_grad_(False)]
        self.teachers[0].weight.mul_(0.5).add_(student.weight.data, alpha=self.args.strength)

    def forward(self, src_tokens, src_lengths, prev_output_tokens):
        encoded = self.encoder(src_tokens, src_lengths)
        x, padding = encoded["encoder_out"][0], encoded["encoder_padding_mask"][0]
        if padding.any():
            x = x.masked_fill(padding.t()[..., None], 0)
        within = data_utils.lengths_to_mask(src_lengths).sum(dim=1, keepdim=True)
        x = self.teachers[0](x) + x[: src_lengths.max()].sum(dim=0) / within
        return self.decoder(prev_output_tokens, encoder_out={**encoded, "encoder_out": [x]})


register_model_architecture("taught", "taught")(base_architecture)


@register_criterion("with_teacher", dataclass=Config)
class WithTeacher(WithTerm):
    def __init__(self, task, sentence_avg, label_smoothing):
        super().__init__(task, sentence_avg, label_smoothing)
        args = {"encoder_layers": 1, "decoder_layers": 1, "encoder_embed_dim": 8, "dropout": 0.0}
        args = argparse.Namespace(**args)
        self.teacher = TransformerModel.build_model(args, task).requires_grad_(False)

    def term(self, model, sample):
        taught, found = (x(**sample["net_input"])[0] for x in (self.teacher, model))
        real = sample["target"] != self.padding_idx
        return F.cross_entropy(found[real], taught[real].softmax(dim=-1), reduction="sum")


@register_criterion("asserts", dataclass=Config)
class Asserts(WithTerm):
    def term(self, model, sample):
        assert (sample["target"] != self.padding_idx).sum(dim=1).max() < 22
        return 0


@register_task("own_multilingual")
class OwnMultilingual(TranslationMultiSimpleEpochTask):
    pass


class Graphs(FairseqDataset):
    """Its `size` says nothing."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.randn(
            2 + index * 5 % 9, 3, generator=torch.Generator().manual_seed(int(index))
        )

    def size(self, index):
        return 1

    num_tokens = size


def collate_graphs(graphs):
    if not graphs:
        return {}
    nodes = nn.utils.rnn.pad_sequence(graphs, batch_first=True)
    bias = torch.zeros(len(graphs), 1 + nodes.size(1), 1 + nodes.size(1))
    for graph_bias, graph in zip(bias, graphs, strict=True):
        graph_bias[:, 1 + len(graph) :] = -math.inf
    return {
        "net_input": {"graph": [nodes, bias], "mode": "odd" if len(graphs[0]) % 2 else "even"},
        "names": [str(graph.sum()) for graph in graphs],
        "target": torch.stack([graph.var() for graph in graphs]),
        "count": len(graphs),
    }


class Backwards(iterators.EpochBatchIterator):
    def ordered_batches(self, *args):
        return super().ordered_batches(*args)[::-1]


@register_task("graphs", dataclass=FairseqDataclass)
class GraphTask(FairseqTask):
    source_dictionary = target_dictionary = None

    def load_dataset(self, split, **kwargs):
        self.datasets[split] = Graphs(24 if split == "train" else 8)

    def get_batch_iterator(self, dataset, num_shards=1, shard_id=0, epoch=1, **unused):
        batches = np.arange(len(dataset)).reshape(-1, 4).tolist()
        return Backwards(dataset, collate_graphs, batches, 1, num_shards, shard_id, epoch=epoch)


@register_model("graph_reader", dataclass=FairseqDataclass)
class GraphReader(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model = cls()
        model.inner, model.outer = nn.Linear(3, 8), nn.Linear(8, 1)
        return model

    def forward(self, graph, mode):
        x = self.inner(F.pad(graph[0], (0, 0, 1, 0)))
        x = (x @ x.transpose(1, 2) + graph[1]).softmax(dim=-1) @ x
        return self.outer(x[:, 0] if mode == "odd" else x[:, 0].tanh())[:, 0]


@register_criterion("squares", dataclass=FairseqDataclass)
class Squares(FairseqCriterion):
    def __init__(self, cfg, task):
        nn.Module.__init__(self)

    def forward(self, model, sample, reduce=True):
        found = model(**sample["net_input"])
        loss, size = (found - sample.get("target", 0)).square().sum(), found.numel()
        return (
            loss,
            size,
            {"loss": loss.data, "ntokens": size, "nsentences": len(sample.get("target", "1"))},
        )

    @staticmethod
    def logging_outputs_can_be_summed():
        return True

    @staticmethod
    def reduce_metrics(logs):
        size = sum(log["ntokens"] for log in logs)
        metrics.log_scalar("loss", sum(log["loss"] for log in logs) / size, size)


@register_model("span_filler", dataclass=FairseqDataclass)
class SpanFiller(BaseFairseqModel):
    @classmethod
    def build_model(cls, cfg, task):
        model = cls()
        model.frames, model.context = nn.Conv1d(1, 4, 400, 400), nn.Conv1d(4, 4, 5, padding=2)
        model.mask_emb = nn.Parameter(torch.ones(4))
        return model

    def forward(self, source):
        frames = self.frames(source[:, None]).transpose(1, 2)
        mask = compute_mask_indices(frames.shape[:2], None, 0.4, 2, min_masks=1)
        mask, x = torch.from_numpy(mask).to(source.device), frames.clone()
        x[mask] = self.mask_emb
        return self.context(x.transpose(1, 2)).transpose(1, 2)[mask] - frames[mask]


@register_model("louder_wav2vec2", dataclass=Wav2Vec2Config)
class LouderWav2vec2(Wav2Vec2Model):
    def forward(self, source, **kwargs):
        output = super().forward(source.tanh(), **kwargs)
        return output | {"features_pen": 3 * output["features_pen"]}


@register_model("shallow_wav2vec2", dataclass=Wav2Vec2Config)
class ShallowWav2vec2(Wav2Vec2Model):
    def forward(self, source, **kwargs):
        return super().forward(source, layer=0, **kwargs)


@register_model("unpadded_ctc", dataclass=Wav2Vec2CtcConfig)
class UnpaddedCtc(Wav2VecCtc):
    def forward(self, source, padding_mask):
        return super().forward(source=source, padding_mask=None)


@register_model("sharper_ctc", dataclass=Wav2Vec2CtcConfig)
class SharperCtc(Wav2VecCtc):
    def forward(self, **kwargs):
        output = super().forward(**kwargs)
        return output | {"encoder_out": 1.5 * output["encoder_out"]}
