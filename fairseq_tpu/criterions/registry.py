"""Which objective stands for which criterion."""

from typing import Any

from fairseq.criterions import CRITERION_REGISTRY

from fairseq_tpu.criterions.cross_entropy import CrossEntropy, LabelSmoothedCrossEntropy
from fairseq_tpu.criterions.ctc import Ctc
from fairseq_tpu.criterions.masked_lm import MaskedLm
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.wav2vec import Wav2vec
from fairseq_tpu.dlrm.criterion import Dlrm
from fairseq_tpu.errors import UnsupportedError

OBJECTIVES: dict[str, type[Objective]] = {
    "cross_entropy": CrossEntropy,
    "label_smoothed_cross_entropy": LabelSmoothedCrossEntropy,
    "masked_lm": MaskedLm,
    "wav2vec": Wav2vec,
    "ctc": Ctc,
    "dlrm": Dlrm,
}


def objective_for(criterion: Any, model: Any) -> Objective:
    for name, objective in OBJECTIVES.items():
        if type(criterion) is CRITERION_REGISTRY[name]:
            return objective(criterion, model)
    raise UnsupportedError(
        f"--tpu does not support the criterion {type(criterion).__name__}, since it would count "
        f"padding rows or read the device. It supports --criterion {', '.join(OBJECTIVES)}."
    )
