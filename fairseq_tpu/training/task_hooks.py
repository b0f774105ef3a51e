"""A task's own code around an update, which runs on the host while the update does not."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

from fairseq.tasks import FairseqTask
from fairseq.tasks.audio_finetuning import AudioFinetuningTask
from fairseq.tasks.translation import TranslationTask
from torch import nn

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.blame import users_line

_READ = (FairseqTask, TranslationTask, AudioFinetuningTask)
_HOOKS = ("train_step", "valid_step", "optimizer_step", "begin_epoch", "begin_valid_epoch")


def own_hooks(task: Any) -> set[str]:
    return {
        hook
        for hook in _HOOKS
        if getattr(type(task), hook) not in (getattr(kind, hook) for kind in _READ)
    }


def check_hooks(task: Any, store_ema: bool) -> None:
    if "optimizer_step" in own_hooks(task):
        where = inspect.getsourcefile(task.optimizer_step)
        raise UnsupportedError(f"it has an optimizer_step of its own, in {where}")
    if store_ema and getattr(task, "uses_ema", False):
        raise UnsupportedError("it runs the model of --store-ema, which is only kept")


def _refuse(what: str) -> NoReturn:
    line = users_line()
    advice = "; move that into the criterion, or the data set" if line else ""
    raise UnsupportedError(f"its train_step {what}{f' at {line}' if line else ''}{advice}")


def _untouchable(what: str) -> Any:
    """Stands for what only the devices have."""

    def touch(*unused: Any, **also_unused: Any) -> NoReturn:
        _refuse(f"uses {what}")

    operators = ("add", "sub", "mul", "truediv")
    names = [f"__{side}{name}__" for name in operators for side in ("", "r", "i")]
    names += ["__getattr__", "__getitem__", "__setitem__", "__iter__", "__contains__", "__len__"]
    names += ["__bool__", "__float__", "__int__", "__neg__", "__lt__", "__gt__", "__format__"]
    return type("OnTheDevices", (), dict.fromkeys([*names, "__torch_function__"], touch))()


_SAMPLE, _LOSS, _SIZE = map(_untouchable, ("the batch", "the loss", "the sample size"))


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
    def __init__(self, task: Any, model: Any, criterion: Any, optimizer: Any) -> None:
        self._task, self._model, self._criterion = task, model, criterion
        self._optimizer, self._own = optimizer, "train_step" in own_hooks(task)

    def __call__(self, number: int, work: Callable[[], None]) -> dict[str, Any]:
        """`work` takes the criterion's place. Returns what the task adds to the log."""
        self._criterion.train()
        if not self._own:
            if not _is_training(self._model):
                self._model.train()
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
            get_lr=self._optimizer.get_lr,
        )
        with replaced(self._criterion, "forward", forward):
            try:
                loss, size, added = self._task.train_step(
                    sample=_SAMPLE,
                    model=self._model,
                    criterion=self._criterion,
                    optimizer=optimizer,
                    update_num=number,
                    ignore_grad=False,
                )
            except (AttributeError, TypeError) as error:
                if (line := users_line(error)) is None:
                    _refuse("does more than call the criterion")
                raise UnsupportedError(f"its train_step cannot run {line}: {error}") from None
        if calls != ["forward", "backward"] or loss is not _LOSS or size is not _SIZE:
            _refuse("does not simply differentiate and return the criterion's loss")
        return dict(added)
