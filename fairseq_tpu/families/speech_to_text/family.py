"""The task `speech_to_text`, its encoders, and its criterion with CTC."""

from fairseq.tasks.speech_to_text import SpeechToTextTask

from fairseq_tpu.families.speech_to_text import encoders, joint_ctc, source, task
from fairseq_tpu.family import Family, Stage

FAMILY = Family(
    "speech_to_text",
    tasks={"speech_to_text": task.TpuSpeechToTextTask},
    sources={SpeechToTextTask: source.feature_source},
    objectives={"label_smoothed_cross_entropy_with_ctc": joint_ctc.WithCtc},
    passes={Stage.PREPARE: [encoders.prepare], Stage.REFINE: [encoders.rewrite]},
    modules=encoders.MODULES,
)
