import torch
import torch.nn.functional as F
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.criterions import label_smoothed_cross_entropy as smoothed
from fairseq.criterions.ctc import CtcCriterion, CtcCriterionConfig
from fairseq.criterions.masked_lm import MaskedLmConfig, MaskedLmLoss
from fairseq.dataclass import FairseqDataclass

Smoothed = smoothed.LabelSmoothedCrossEntropyCriterion
Config = smoothed.LabelSmoothedCrossEntropyCriterionConfig


@register_criterion("renamed", dataclass=Config)
class Renamed(Smoothed):
    pass


@register_criterion("with_entropy", dataclass=Config)
class WithEntropy(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        scores = model.get_normalized_probs(model(**sample["net_input"]), log_probs=True)
        entropy = -(scores.exp() * scores).sum(-1).masked_fill(sample["target"] == 1, 0)
        loss = loss - 0.1 * entropy.sum()
        return loss, size, {**logged, "loss": loss.item(), "most": float(entropy.max())}

    @classmethod
    def reduce_metrics(cls, logging_outputs):
        super().reduce_metrics(logging_outputs)
        metrics.log_scalar("most_entropy", max(logged["most"] for logged in logging_outputs))


@register_criterion("r_drop", dataclass=Config)
class RDrop(Smoothed):
    def forward(self, model, sample, reduce=True):
        outputs = [model(**sample["net_input"]) for _ in range(2)]
        (a, nll), (b, _) = (self.compute_loss(model, output, sample) for output in outputs)
        p, q = (model.get_normalized_probs(output, log_probs=True) for output in outputs)
        gap = F.kl_div(p, q, reduction="none", log_target=True)
        loss = (a + b) / 2 + gap.masked_fill(sample["target"].eq(1).unsqueeze(-1), 0.0).sum()
        logged = {"loss": loss.data, "nll_loss": nll.data, "nsentences": len(sample["target"])}
        size = sample["ntokens"]
        return loss, size, {**logged, "ntokens": size, "sample_size": size}


@register_criterion("by_sentence", dataclass=FairseqDataclass)
class BySentence(FairseqCriterion):
    """A mean for each sentence, with a weight from the task and a learnt temperature."""

    def __init__(self, cfg, task):
        super().__init__(task)
        self.temperature = torch.nn.Parameter(torch.ones(()))
        self.word_weights = torch.linspace(1, 2, len(task.target_dictionary))

    def forward(self, model, sample, reduce=True):
        logits, target = model(**sample["net_input"])[0] / self.temperature, sample["target"]
        weights = self.word_weights.to(logits.device)
        losses = F.cross_entropy(logits.transpose(1, 2), target, reduction="none") * weights[target]
        losses[target == self.padding_idx] = 0
        means = losses.sum(dim=1) / target.ne(self.padding_idx).sum(dim=1)
        loss, rows = (means * sample.get("weights", 1)).sum(), target.size(0)
        return loss, rows, {"loss": loss.item(), "rows": rows, "ntokens": int(sample["ntokens"])}

    @staticmethod
    def reduce_metrics(logging_outputs):
        loss, rows = (sum(logged[key] for logged in logging_outputs) for key in ("loss", "rows"))
        metrics.log_scalar("loss", loss / rows, rows)
        metrics.log_scalar("rows", rows)


def _halved(parent):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = parent.forward(self, model, sample, reduce)
        return loss / 2, size, {**logged, "loss": logged["loss"] / 2}

    return type(f"Halved{parent.__name__}", (parent,), {"forward": forward})


register_criterion("halved_masked_lm", dataclass=MaskedLmConfig)(_halved(MaskedLmLoss))
register_criterion("halved_ctc", dataclass=CtcCriterionConfig)(_halved(CtcCriterion))


@register_criterion("word_dropout", dataclass=MaskedLmConfig)
class WordDropout(MaskedLmLoss):
    def forward(self, model, sample, reduce=True):
        tokens = sample["net_input"]["src_tokens"]
        sample["net_input"]["src_tokens"] = tokens.masked_fill(tokens % 3 == 2, 3)
        return super().forward(model, sample, reduce)


@register_criterion("both_sides", dataclass=Config)
class BothSides(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, _, logged = super().forward(model, sample, reduce)
        size = both = 0 + sample["target"].ne(self.padding_idx).sum().item()
        both += sample["net_input"]["src_tokens"].ne(self.padding_idx).sum().item()
        halved = sample["ntokens"]
        halved /= 2
        return loss * (both / both), size, {**logged, "sample_size": size}


@register_criterion("warms_up", dataclass=Config)
class WarmsUp(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        return loss + min(1, model.told / 10) * sample["target"].size(1), size, logged


@register_criterion("reads_values", dataclass=Config)
class ReadsValues(Smoothed):
    def forward(self, model, sample, reduce=True):
        (loss, size, logged), task = super().forward(model, sample, reduce), self.task
        weights = torch.from_numpy(task.word_weights).to(loss.device)
        loss = loss * weights[5] * task.table[5] * task.weight.value
        return loss, size, {**logged, "loss": loss.data}


@register_criterion("counts_padding", dataclass=Config)
class CountsPadding(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        return loss * sample["target"].size(1), size, logged


@register_criterion("selects", dataclass=Config)
class Selects(Smoothed):
    def compute_loss(self, model, net_output, sample, reduce=True):
        real = sample["target"] != self.padding_idx
        loss = net_output[0][real].median()
        return loss, loss


class WithTerm(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        loss = loss + self.term(model, sample)
        return loss, size, {**logged, "loss": loss.data}

    def pooled(self, model, tokens):
        real = tokens.ne(self.padding_idx)[..., None]
        return F.normalize((model.decoder.embed_tokens(tokens) * real).sum(dim=1), dim=-1)

    def contrast(self, model, sample):
        """Each source has to find its target among those of the batch."""
        sources = self.pooled(model, sample["net_input"]["src_tokens"])
        scores = 5 * sources @ self.pooled(model, sample["target"]).T
        return -scores.log_softmax(dim=1).diagonal().sum()


@register_criterion("contrastive", dataclass=Config)
class Contrastive(WithTerm):
    def term(self, model, sample):
        return 10 * self.contrast(model, sample)


@register_criterion("lightly_contrastive", dataclass=Config)
class LightlyContrastive(WithTerm):
    def term(self, model, sample):
        return 2e-3 * self.contrast(model, sample)


@register_criterion("mean_of_batch", dataclass=Config)
class MeanOfBatch(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        return loss / size, 1, {**logged, "loss": loss.data / size, "sample_size": 1}


@register_criterion("logs_a_mean", dataclass=Config)
class LogsAMean(Smoothed):
    def forward(self, model, sample, reduce=True):
        loss, size, logged = super().forward(model, sample, reduce)
        return loss, size, {**logged, "length": sample["ntokens"] / sample["nsentences"]}

    @classmethod
    def reduce_metrics(cls, logging_outputs):
        super().reduce_metrics(logging_outputs)
        lengths = [logged["length"] for logged in logging_outputs]
        metrics.log_scalar("length", sum(lengths) / len(lengths))


@register_criterion("two_views", dataclass=Config)
class TwoViews(WithTerm):
    def term(self, model, sample):
        first, second = (model(**sample["net_input"])[0] for _ in range(2))
        return (first - second).square().mean(dim=-1).sum()


@register_criterion("doubled_batch", dataclass=Config)
class DoubledBatch(WithTerm):
    def term(self, model, sample):
        doubled = {name: torch.cat([x, x]) for name, x in sample["net_input"].items()}
        first, second = model(**doubled)[0].chunk(2)
        return (first - second).square().mean(dim=-1).sum()


@register_criterion("noised_views", dataclass=Config)
class NoisedViews(WithTerm):
    def term(self, model, sample):
        words = model.decoder.embed_tokens(sample["target"]) + 1
        first, second = (words * torch.randn_like(words) for _ in range(2))
        return (first - second).square().mean(dim=-1).sum()


@register_criterion("switched", dataclass=Config)
class Switched(WithTerm):
    """The task `switches` sets one of its weights for a while."""

    def __init__(self, task, sentence_avg, label_smoothing):
        super().__init__(task, sentence_avg, label_smoothing)
        self.number = 0.0
        self.register_buffer("tensor", torch.zeros(()))

    def term(self, model, sample):
        return (self.number + self.tensor) * self.contrast(model, sample)


@register_criterion("counts_calls", dataclass=Config)
class CountsCalls(WithTerm):
    calls = 0

    def term(self, model, sample):
        self.calls += self.training
        return (2.5 + self.calls) * self.contrast(model, sample)


@register_criterion("gated_by_chance", dataclass=Config)
class GatedByChance(WithTerm):
    def term(self, model, sample):
        words = model.decoder.embed_tokens(sample["target"]) + 1
        first, second = words, words * (torch.rand_like(words) > 0.02)
        return (first - second).square().mean(dim=-1).sum()
