"""Find the source for a task's data, or say why it has none."""

from typing import Any

from fairseq.data import RoundRobinZipDatasets
from fairseq.tasks import FairseqTask

from fairseq_tpu.errors import UnsupportedError, UsageError
from fairseq_tpu.tasks.source import Source
from fairseq_tpu.tasks.tokens import TokenSource


def source_for(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    """A task may offer its own with `batch_source`; otherwise its batches must hold tokens."""
    if hasattr(task, "batch_source"):
        return task.batch_source(dataset, model, training)
    if type(task).get_batch_iterator is not FairseqTask.get_batch_iterator:
        raise UnsupportedError("it makes its batches in a get_batch_iterator of its own")
    if isinstance(dataset, RoundRobinZipDatasets):
        raise UnsupportedError("each of its batches is made of several")
    if getattr(dataset, "supports_prefetch", False):
        dataset.prefetch(range(len(dataset)))
    try:
        return TokenSource(dataset, task.target_dictionary)
    except UsageError:
        raise
    except Exception as error:  # Nothing obliges a data set to answer what we ask of it.
        raise UnsupportedError(
            f"its {type(dataset).__name__} is not one of plain tokens ({error!r})"
        ) from None


def check_hooks(task: Any, name: str) -> None:
    """Refuse a task whose own code would work on the host's copy of the model, to no effect."""
    for hook in ("train_step", "valid_step", "optimizer_step", "begin_epoch", "begin_valid_epoch"):
        function = getattr(type(task), hook)
        ours = function.__module__.startswith("fairseq_tpu.")
        # Translation's adds BLEU, which we compute with it on the host.
        read = (getattr(FairseqTask, hook).__qualname__, "TranslationTask.valid_step")
        if not ours and function.__qualname__ not in read:
            raise UnsupportedError(
                f"--tpu does not support the task {name}: it has a {hook} of its own, which "
                "cannot be part of a compiled update. Train it without --tpu."
            )
