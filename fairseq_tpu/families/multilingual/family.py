"""`--task translation_multi_simple_epoch`. Its model is a Transformer."""

from fairseq_tpu.families.multilingual.task import TpuMultiSimpleEpochTask
from fairseq_tpu.family import Family

FAMILY = Family("multilingual", tasks={"translation_multi_simple_epoch": TpuMultiSimpleEpochTask})
