"""data2vec's tasks, objectives and modules."""

from fairseq.models.wav2vec import Wav2VecCtc

from fairseq_tpu.families.data2vec import objective, sources, teacher
from fairseq_tpu.families.speech import ctc, encoder, tasks
from fairseq_tpu.family import Family

FAMILY = Family(
    "data2vec",
    tasks=tasks.TASKS,
    sources=tasks.SOURCES,
    objectives={("model", sources.NAME): objective.Regression, ("ctc", Wav2VecCtc): ctc.Ctc},
    passes=encoder.passes_for(sources.Data2vec, teacher.prepare),
    modules=encoder.MODULES,
)
