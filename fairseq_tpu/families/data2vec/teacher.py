"""The moving average that gives data2vec its targets. The model's `set_num_updates` moves it."""

from typing import Any

import torch
from fairseq.modules import EMAModule
from torch import Tensor
from torch.overrides import wrap_torch_function

from fairseq_tpu.modules.recomputation import unwrap_layers
from fairseq_tpu.modules.static_model import Allows, StaticModel

_WATCHED_AFTER = 5000
"""From here on, fairseq stops a run whose targets or predictions have collapsed."""


@wrap_torch_function(lambda teachers, *unused: teachers)
def move_(teachers: list[Tensor], students: list[Tensor], moving: int, shares: Tensor) -> None:
    """The first `moving` are mixed, and the others copied.

    It is one operation to whoever writes down what a hook does, and `shares` is an input. So its
    graph is traced once, although the decay changes with each update.
    """
    old, new = shares.unbind()
    for place, (teacher, student) in enumerate(zip(teachers, students, strict=True)):
        teacher.copy_(old * teacher + new * student if place < moving else student)


class _Average(EMAModule):
    """Weights are fp32 here, so it keeps no second copy of them."""

    @property
    def fp32_params(self) -> dict[str, Tensor]:
        return dict(self.model.state_dict())

    @torch.no_grad()
    def step(self, new_model: Any) -> None:
        by_name = dict([*self.model.named_parameters(), *self.model.named_buffers()])
        weights = dict(new_model.named_parameters())
        moving = {n: x for n, x in weights.items() if x.requires_grad and n not in self.skip_keys}
        students = moving | weights | dict(new_model.named_buffers())
        shares = torch.tensor([self.decay, 1 - self.decay])
        move_([by_name[name] for name in students], list(students.values()), len(moving), shares)


def prepare(static: StaticModel) -> None:
    model = static.original
    if getattr(model, "final_proj", None) is None:  # Fine-tuning has no teacher.
        return
    if model.ema is None:  # fairseq would make it in the first update, from the same weights.
        model.make_ema_teacher()
    vars(model.ema).pop("fp32_params", None)
    model.ema.__class__ = _Average
    copied = StaticModel(model.ema.model, static.settings)
    unwrap_layers(copied)
    static.root.teacher = copied.root.eval()
    static.verdicts[copied.root] = Allows.ALL
    static.knobs["ema_decay"] = lambda updates: model.ema.get_decay() * 1000
    static.knobs["watched"] = lambda updates: updates > _WATCHED_AFTER
