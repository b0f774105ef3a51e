"""BART's tasks. Its model is a Transformer."""

from fairseq.models.bart import BARTModel

from fairseq_tpu.families.bart import denoising, finetuning
from fairseq_tpu.family import Family
from fairseq_tpu.modules.static_model import Allows

FAMILY = Family(
    "bart",
    tasks={
        "denoising": denoising.TpuDenoisingTask,
        "multilingual_denoising": denoising.TpuMultilingualDenoisingTask,
        "translation_from_pretrained_bart": finetuning.TpuTranslationFromPretrainedBARTTask,
    },
    modules={BARTModel: Allows.ALL},
)
