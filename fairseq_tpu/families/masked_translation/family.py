"""`--task translation_lev` with `--criterion nat_loss`. The noise is drawn as a batch is made."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from fairseq.data import BaseWrapperDataset, data_utils
from fairseq.models import nat
from fairseq.tasks import FairseqTask
from fairseq.tasks.translation_lev import TranslationLevenshteinTask
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.token_loss import token_loss
from fairseq_tpu.data.sources.source import Sample
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.family import Family
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import Allows, StaticModel
from fairseq_tpu.modules.transformer import Projection

_MODELS = (nat.CMLMNATransformerModel, nat.NATransformerModel)


class _OwnDraws(TorchFunctionMode):
    """torch's global generator belongs to the thread that trains."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        seeded = {"generator": self._generator} if func is Tensor.uniform_ else {}
        return func(*args, **(kwargs or {}), **seeded)


class _Noised(BaseWrapperDataset):
    def __init__(self, dataset: Any, noise: Callable[[Tensor], Tensor]) -> None:
        super().__init__(dataset)
        self._noise = noise

    def filter_indices_by_size(self, indices: np.ndarray, max_sizes: Any) -> Any:
        return self.dataset.filter_indices_by_size(indices, max_sizes)

    def collater(self, samples: list[Any]) -> Sample:
        sample = self.dataset.collater(samples)
        if sample.get("target") is not None:
            with _OwnDraws(np.random.randint(2**31)):
                sample["prev_target"] = self._noise(sample["target"])
        return sample


class _NoisedSource(TokenSource):
    packable, _needs_padder = False, True


class TpuTranslationLevenshteinTask(TranslationLevenshteinTask):
    train_step, valid_step = FairseqTask.train_step, FairseqTask.valid_step

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        super().load_dataset(split, *args, **kwargs)
        self.datasets[split] = _Noised(self.datasets[split], self.inject_noise)

    def batch_source(self, dataset: Any, model: Any, training: bool) -> TokenSource:
        if isinstance(model, nat.LevenshteinTransformerModel):
            raise UnsupportedError(
                f"{type(model).__name__} gets its targets from edit distances on the host"
            )
        if dataset.supports_prefetch:
            dataset.prefetch(range(len(dataset)))
        with data_utils.numpy_seed(0):
            return _NoisedSource(dataset, self.tgt_dict)


class MeanLosses(Objective):
    statistics = (*Objective.statistics, "nll_loss", "word_ins-loss", "length-loss")
    sums_rows = False

    def __call__(self, model: StaticModel, batch: dict[str, Any]) -> dict[str, Tensor]:
        if "prev_target" not in batch.get("sample", ()):
            raise UnsupportedError("--criterion nat_loss runs with --task translation_lev")
        target = batch["target"]
        inputs = batch["src_tokens"], batch["src_lengths"], batch["sample"]["prev_target"]
        outputs = model.root(*inputs, target)
        words, length = outputs["word_ins"], outputs["length"]
        scores, counted = words["out"], words["mask"]
        size = len(scores.weight) if isinstance(scores, Projection) else scores.size(-1)
        # This criterion spreads the smoothing over all words, the right one included.
        smoothing = words["ls"] * (size - 1) / size
        of_words = token_loss(scores, target, counted, smoothing, model)
        rows = below(batch["nsentences"], len(target))
        of_length = token_loss(length["out"], length["tgt"], rows, 0.0, model)
        masked = counted.sum().float().clamp(min=1)
        word_loss, length_loss = of_words.loss / masked, of_length.loss / rows.sum().clamp(min=1)
        return {
            "loss": word_loss + length["factor"] * length_loss,
            "nll_loss": of_words.nll.sum() / masked,
            "word_ins-loss": word_loss,
            "length-loss": length_loss,
            "sample_size": batch["real"],
        }


FAMILY = Family(
    "masked_translation",
    tasks={"translation_lev": TpuTranslationLevenshteinTask},
    objectives={("nat_loss", model): MeanLosses for model in _MODELS},
    modules=dict.fromkeys(
        (*_MODELS, nat.FairseqNATEncoder, nat.NATransformerDecoder), Allows.ALL & ~Allows.PACKING
    ),
)
