"""wav2vec 2.0's tasks, objectives and modules."""

from fairseq.models import wav2vec

from fairseq_tpu.families.speech import ctc, encoder, tasks
from fairseq_tpu.families.wav2vec2 import contrastive, quantizer
from fairseq_tpu.families.wav2vec2.sources import Wav2vec2
from fairseq_tpu.family import Family

FAMILY = Family(
    "wav2vec2",
    tasks=tasks.TASKS,
    sources=tasks.SOURCES,
    objectives={
        ("wav2vec", wav2vec.Wav2Vec2Model): contrastive.Wav2vec,
        ("ctc", wav2vec.Wav2VecCtc): ctc.Ctc,
    },
    passes=encoder.passes_for(Wav2vec2, quantizer.prepare),
    modules=encoder.MODULES,
)
