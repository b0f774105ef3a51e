"""The `dummy_*` tasks."""

from fairseq_tpu.families.synthetic import tasks
from fairseq_tpu.family import Family

FAMILY = Family(
    "synthetic",
    tasks={
        "dummy_lm": tasks.TpuDummyLMTask,
        "dummy_masked_lm": tasks.TpuDummyMaskedLMTask,
        "dummy_mt": tasks.TpuDummyMTTask,
    },
)
