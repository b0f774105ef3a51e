"""wav2vec 2.0's tasks, objectives and modules."""

from fairseq import modules
from fairseq.models import wav2vec
from fairseq.tasks.audio_finetuning import AudioFinetuningTask
from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_tpu.families.wav2vec2 import contrastive, ctc, encoder, tasks
from fairseq_tpu.family import Family, Stage
from fairseq_tpu.modules.static_model import Allows

# Not the model, its encoder or its quantiser, whose forwards draw from NumPy or read a Python
# value. Our objectives go round those, and `prepare_wav2vec` says so where they apply.
_READ = (
    modules.Fp32GroupNorm,
    modules.SamePad,
    modules.TransposeLast,
    wav2vec.ConvFeatureExtractionModel,
    wav2vec.TransformerSentenceEncoderLayer,
)

FAMILY = Family(
    "wav2vec2",
    tasks={
        "audio_pretraining": tasks.TpuAudioPretrainingTask,
        "audio_finetuning": tasks.TpuAudioFinetuningTask,
    },
    sources={
        AudioPretrainingTask: tasks.pretraining_source,
        AudioFinetuningTask: tasks.labelled_source,
    },
    objectives={
        ("wav2vec", wav2vec.Wav2Vec2Model): contrastive.Wav2vec,
        ("ctc", wav2vec.Wav2VecCtc): ctc.Ctc,
    },
    passes={Stage.PREPARE: [encoder.prepare_wav2vec], Stage.GATE: [encoder.gate_layers]},
    modules=dict.fromkeys(_READ, Allows.ALL & ~Allows.PACKING),
)
