"""How each family of tasks fills a batch shape."""


def register() -> None:
    """Let the stock names resolve to our subclasses. Other tasks need none to be padded."""
    from fairseq.tasks import TASK_REGISTRY

    from fairseq_tpu.tasks import denoising, masked_lm, mbart_finetuning, synthetic

    TASK_REGISTRY.update(
        denoising=denoising.TpuDenoisingTask,
        multilingual_denoising=denoising.TpuMultilingualDenoisingTask,
        translation_from_pretrained_bart=mbart_finetuning.TpuTranslationFromPretrainedBARTTask,
        masked_lm=masked_lm.TpuMaskedLMTask,
        dummy_lm=synthetic.TpuDummyLMTask,
        dummy_masked_lm=synthetic.TpuDummyMaskedLMTask,
        dummy_mt=synthetic.TpuDummyMTTask,
    )
