"""A task's `train_step` that works on the batch or the loss, traced in the criterion's place."""

import functools
import operator
from types import SimpleNamespace
from typing import Any

import torch

from fairseq_tpu.criterions.as_written import AsWritten
from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.patches import replaced

_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
_OPERATORS = [*_BINARY, "lt", "le", "gt", "ge", "eq", "ne", "neg", "index"]
_BUILTINS: list[Any] = [int, float, bool, hash, format, str, abs, round]


class UpdateNumber:
    """It notes what is asked of it, so that a trace serves for as long as the answers hold."""

    def __init__(self, value: int) -> None:
        self.value, self._answers = value, list[tuple[Any, Any, Any]]()

    def answer(self, question: Any, *others: Any) -> Any:
        self._answers.append((question, others, answer := question(self.value, *others)))
        return answer

    def differs_at(self, value: int) -> bool:
        return value != self.value and any(
            torch.is_tensor(answer) or question(value, *others) != answer
            for question, others, answer in self._answers
        )


def _swapped(question: Any, value: int, other: Any) -> Any:
    return question(other, value)


_QUESTIONS: dict[str, Any] = {name: getattr(operator, name) for name in _OPERATORS}
_QUESTIONS |= {f"r{name}": functools.partial(_swapped, _QUESTIONS[name]) for name in _BINARY}
_QUESTIONS |= {builtin.__name__: builtin for builtin in _BUILTINS}
for _name, _question in _QUESTIONS.items():
    setattr(UpdateNumber, f"__{_name}__", functools.partialmethod(UpdateNumber.answer, _question))


class OwnStep(AsWritten):
    def __init__(self, task: Any, *args: Any) -> None:
        super().__init__(*args)
        self.task, self.number = task, UpdateNumber(0)
        self.tells_model = True
        """Whether it calls `set_num_updates`, which then runs ahead of it like any hook."""

    def run(self, model: Any, sample: Any, updates: int) -> Any:
        if not torch.is_grad_enabled():
            return super().run(model, sample, updates)
        self.number, calls = UpdateNumber(updates), []

        def tell(number: Any) -> None:
            if number is not self.number or "backward" in calls:
                raise UnsupportedError(
                    "its train_step calls set_num_updates late, or with its own number"
                )
            calls.append("tell")

        def backward(loss: Any) -> None:
            calls.append("backward")
            loss.backward()

        with replaced(model, "set_num_updates", tell):
            loss, size, logged = self.task.train_step(
                sample=sample,
                model=model,
                criterion=self.criterion,
                optimizer=SimpleNamespace(backward=backward),
                update_num=self.number,
                ignore_grad=False,
            )
        self.tells_model = "tell" in calls
        return (loss if torch.is_tensor(loss) else torch.tensor(float(loss))).detach(), size, logged
