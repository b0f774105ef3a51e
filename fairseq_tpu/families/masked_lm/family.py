"""`--task masked_lm`, with RoBERTa or BERT."""

from fairseq import modules
from fairseq.models import masked_lm, roberta
from fairseq.tasks.masked_lm import MaskedLMTask

from fairseq_tpu.families.masked_lm import heads, objective, tasks
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import Allows

_REVIEWED = (
    modules.TransformerSentenceEncoder,
    modules.TransformerSentenceEncoderLayer,
    masked_lm.MaskedLMEncoder,
    masked_lm.MaskedLMModel,
    roberta.RobertaEncoder,
    roberta.RobertaLMHead,
    roberta.RobertaModel,
)

FAMILY = Family(
    "masked_lm",
    tasks={"masked_lm": tasks.TpuMaskedLMTask},
    sources={MaskedLMTask: tasks.masked_source},
    objectives={"masked_lm": objective.MaskedLm},
    passes={Stage.REWRITE: [heads.gather_masked_places]},
    modules=dict.fromkeys(_REVIEWED, Allows.ALL),
)
