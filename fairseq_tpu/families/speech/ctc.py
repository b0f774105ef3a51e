"""`ctc` over `wav2vec_ctc` and `hubert_ctc`."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import editdistance
import torch
from fairseq.data.data_utils import post_process
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError, untouchable
from fairseq_tpu.families.speech import encoder
from fairseq_tpu.families.speech.ctc_loss import ctc_loss
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.patches import replaced


def collapse(best_letters: Tensor, blank: int) -> list[int]:
    return [letter for letter in best_letters.unique_consecutive().tolist() if letter != blank]


def letter_scores(model: StaticModel, batch: dict[str, Tensor]) -> Tensor:
    """[row, frame, letter]"""
    root, head = model.root, model.root.w2v_encoder
    frozen = model.updates < head.freeze_finetune_updates
    padding = untouchable("it reads the waveform's padding, which a batch does not carry")

    def forward(source: Tensor, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        encoder.refuse_other_arguments(type(head).forward, args, kwargs, padding_mask=padding)
        with torch.set_grad_enabled(torch.is_grad_enabled() and not frozen):
            features = encoder.extract(model, head.w2v_model, batch | {"source": source})
            x = encoder.contextualize(head.w2v_model, head.w2v_model.layer_norm(features), batch)
        logits = head.proj(head.final_dropout(x)).float().transpose(0, 1)
        return {"encoder_out": logits, "padding_mask": ~encoder.real_frames(batch, x.size(1))}

    with replaced(head, "forward", forward):
        logits = root(source=batch["source"], padding_mask=padding)["encoder_out"].transpose(0, 1)
    if not getattr(root, "blank_weight", 0):
        return logits
    blank = logits[..., :1] * (root.blank_mode == "add") + root.blank_weight
    return torch.cat([blank, logits[..., 1:]], dim=-1)


class Ctc(Objective):
    details, calls = ("best_letters",), ("forward",)

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if criterion.w2l_decoder is not None:
            raise UnsupportedError("--tpu validates with greedy decoding; drop --wer-kenlm-model")

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        criterion, logits = self.criterion, letter_scores(model, batch)
        size, blank = logits.size(1), criterion.blank_idx
        log_probs, frames = logits.log_softmax(dim=-1), size - batch["padding_counts"]
        labels, lengths = batch["target"], batch["target_lengths"]
        losses = ctc_loss(log_probs, labels, frames, lengths, blank, criterion.zero_infinity)
        best = logits.argmax(dim=-1).int()
        return {
            "loss": losses.sum(),
            "sample_size": batch["nsentences" if criterion.sentence_avg else "ntokens"],
            "best_letters": torch.where(encoder.real_frames(batch, size), best, blank),
        }

    def host_statistics(self, sample: Any, details: Sequence[Tensor]) -> dict[str, Any]:
        criterion, dictionary = self.criterion, self.criterion.task.target_dictionary
        counts: Counter[str] = Counter()
        rows = zip(sample["target"], sample["target_lengths"], details[0], strict=False)
        for padded, length, best in rows:
            heard, said = collapse(best, criterion.blank_idx), padded[:length].tolist()
            heard_words, said_words = (
                post_process(dictionary.string(letters), criterion.post_process).split()
                for letters in (heard, said)
            )
            wrong_words = editdistance.eval(heard_words, said_words)
            counts.update(c_errors=editdistance.eval(heard, said), c_total=len(said))
            counts.update(w_errors=wrong_words, wv_errors=wrong_words, w_total=len(said_words))
        return dict(counts)
