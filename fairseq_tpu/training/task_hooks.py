"""A task's own code around an update."""

from typing import Any

from fairseq.tasks import FairseqTask
from fairseq.tasks.audio_finetuning import AudioFinetuningTask
from fairseq.tasks.translation import TranslationTask

from fairseq_tpu.errors import UnsupportedError


def check_hooks(task: Any, name: str) -> None:
    """Refuse a task whose own code would work on the host's copy of the model, to no effect."""
    for hook in ("train_step", "valid_step", "optimizer_step", "begin_epoch", "begin_valid_epoch"):
        read = (getattr(kind, hook) for kind in (FairseqTask, TranslationTask, AudioFinetuningTask))
        if getattr(type(task), hook) not in read:
            raise UnsupportedError(
                f"--tpu does not support the task {name}: it has a {hook} of its own, which "
                "cannot be part of a compiled update. Train it without --tpu."
            )
