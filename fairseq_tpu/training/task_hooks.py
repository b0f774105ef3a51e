"""A task's own code around an update, which runs on the host while the update does not."""

from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, NoReturn

from fairseq.tasks import FairseqTask
from fairseq.tasks.audio_finetuning import AudioFinetuningTask
from fairseq.tasks.translation import TranslationTask
from torch import nn

from fairseq_tpu.errors import UnsupportedError, untouchable
from fairseq_tpu.patches import replaced
from fairseq_tpu.user_code.late_state import aside

_REVIEWED = (FairseqTask, TranslationTask, AudioFinetuningTask)
_HOOKS = ("train_step", "valid_step", "optimizer_step", "begin_epoch", "begin_valid_epoch")


def own_hooks(task: Any) -> set[str]:
    return {
        hook
        for hook in _HOOKS
        if getattr(type(task), hook) not in (getattr(kind, hook) for kind in _REVIEWED)
    }


def check_hooks(task: Any, store_ema: bool) -> None:
    if store_ema and getattr(task, "uses_ema", False):
        raise UnsupportedError("it runs the model of --store-ema, which is only kept")


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"its train_step {what}, and did not at the start")


_SAMPLE, _LOSS, _SIZE = (
    untouchable(f"its train_step uses the {what}, and did not at the start")
    for what in ("batch", "loss", "sample size")
)


class _Added(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        _refuse(f"reads {key!r} of the logging output")

    def get(self, key: str, default: Any = None) -> Any:
        return self[key]


def _is_training(module: nn.Module) -> bool:
    """Whether `train()` would do nothing. Asking is several times as fast as calling it."""
    plain = type(module).train is nn.Module.train and "train" not in vars(module)
    children = (child for child in module._modules.values() if child is not None)
    return plain and module.training and all(map(_is_training, children))


class TrainStep:
    def __init__(
        self, task: Any, model: Any, criterion: Any, get_lr: Any, traced: Any = None
    ) -> None:
        """`traced` is the objective that runs the task's `train_step`, if one does."""
        self._task, self._model, self._criterion = task, model, criterion
        self._get_lr, self._traced = get_lr, traced
        self._own = traced is None and "train_step" in own_hooks(task)

    def only_surrounds_the_criterion(self, numbers: Iterable[int]) -> bool:
        """Then it can stay on the host, and the criterion keeps its fast path."""
        try:
            for number in numbers if self._own else ():
                with aside(self._model, self._criterion, self._task):
                    self(number, lambda: None)
        except Exception:  # Code may fail in any way on a batch that is none.
            return False
        return True

    def __call__(self, number: int, work: Callable[[], None]) -> dict[str, Any]:
        """`work` takes the criterion's place. Returns what the task adds to the log."""
        self._criterion.train()
        if not self._own:
            if not _is_training(self._model):
                self._model.train()
            if self._traced is None or self._traced.tells_model:
                self._model.set_num_updates(number)
            work()
            return {}
        calls: list[str] = []
        stock = self._criterion.forward

        def forward(model: Any, sample: Any, *args: Any, **kwargs: Any) -> Any:
            if calls or model is not self._model or sample is not _SAMPLE or args or kwargs:
                _refuse("does not simply call the criterion once")
            calls.append("forward")
            with replaced(self._criterion, "forward", stock):
                work()
            return _LOSS, _SIZE, _Added()

        optimizer = SimpleNamespace(
            backward=lambda loss: calls.append("backward" if loss is _LOSS else "other"),
            get_lr=self._get_lr,
        )
        with replaced(self._criterion, "forward", forward):
            loss, size, added = self._task.train_step(
                sample=_SAMPLE,
                model=self._model,
                criterion=self._criterion,
                optimizer=optimizer,
                update_num=number,
                ignore_grad=False,
            )
        if calls != ["forward", "backward"] or loss is not _LOSS or size is not _SIZE:
            _refuse("does not simply differentiate and return the criterion's loss")
        return dict(added)
