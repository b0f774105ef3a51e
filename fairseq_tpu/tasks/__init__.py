"""How each family of tasks fills a batch shape."""


def register() -> None:
    """Let the stock names resolve to our subclasses. Other tasks need none to be padded."""
    from fairseq.tasks import TASK_REGISTRY

    from fairseq_tpu.dlrm import criterion, schedule, task  # noqa: F401 (they register themselves)
    from fairseq_tpu.tasks import denoising, masked_lm, mbart_finetuning, speech, synthetic

    TASK_REGISTRY.update(
        denoising=denoising.TpuDenoisingTask,
        multilingual_denoising=denoising.TpuMultilingualDenoisingTask,
        translation_from_pretrained_bart=mbart_finetuning.TpuTranslationFromPretrainedBARTTask,
        masked_lm=masked_lm.TpuMaskedLMTask,
        audio_pretraining=speech.TpuAudioPretrainingTask,
        audio_finetuning=speech.TpuAudioFinetuningTask,
        dummy_lm=synthetic.TpuDummyLMTask,
        dummy_masked_lm=synthetic.TpuDummyMaskedLMTask,
        dummy_mt=synthetic.TpuDummyMTTask,
    )
