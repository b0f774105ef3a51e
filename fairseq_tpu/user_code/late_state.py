"""State that a model keeps outside its `state_dict`, or first creates in `set_num_updates`."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fairseq_tpu.errors import require_known_version
from fairseq_tpu.user_code.foreign import is_foreign
from fairseq_tpu.user_code.places import Place, Substitution, loose_places, registered_places
from fairseq_tpu.user_code.snapshot import Snapshot

KEY, _VERSION = "fairseq_tpu_tensors", 1


@contextlib.contextmanager
def aside(model: nn.Module, *others: Any) -> Iterator[None]:
    """Nothing that is done to them meanwhile stays, not even to a weight."""
    modules = [x for x in (model, *others) if isinstance(x, nn.Module)]
    places = [
        x for module in modules for x in (*registered_places([module]), *_loose_places(module))
    ]
    weights = list({id(x): x for *_, x in places if isinstance(x, nn.Parameter)}.values())
    copies = [nn.Parameter(x.detach().clone(), x.requires_grad) for x in weights]
    with Substitution(places, weights, copies), Snapshot([model, *others]):
        yield


def _loose_places(model: nn.Module) -> list[Place]:
    return loose_places(module for module in model.modules() if is_foreign(type(module)))


def _loose(model: nn.Module) -> list[Tensor]:
    return list({id(tensor): tensor for *_, tensor in _loose_places(model)}.values())


def creates_state(model: Any, updates: int) -> bool:
    def count() -> int:
        return len(_loose(model)) + sum(1 + len(vars(module)) for module in model.modules())

    hooks = (getattr(type(module), "set_num_updates", None) for module in model.modules())
    if not any(map(is_foreign, filter(None, hooks))):
        return False
    with aside(model):
        before = count()
        model.set_num_updates(updates)
        return count() > before


def stored(model: nn.Module, changed: list[Tensor], saved: dict[str, Any]) -> dict[str, Any]:
    """Those that have `changed`, and that the `saved` weights lack, by their places."""
    known = {x.data_ptr() for x in pytree.tree_leaves(saved) if isinstance(x, Tensor)}
    wanted = {id(x) for x in changed if x.data_ptr() not in known}
    tensors = {n: x.detach() for n, x in enumerate(_loose(model)) if id(x) in wanted}
    return {"version": _VERSION, "tensors": tensors}


def restore(model: nn.Module, state: dict[str, Any]) -> None:
    require_known_version(state, _VERSION, "the checkpoint")
    tensors = dict(enumerate(_loose(model)))
    if all(n in tensors and tensors[n].shape == x.shape for n, x in state["tensors"].items()):
        for place, value in state["tensors"].items():
            tensors[place].data = value
