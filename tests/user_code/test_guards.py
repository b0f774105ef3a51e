"""Whatever Python value code has read is watched, or else that code needs a trace each time."""

import array
import collections
import copy
import dataclasses
import datetime
import functools
import itertools
import logging
import math
import operator
import os
import random
import sys
import threading
import time
import weakref
from argparse import Namespace

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary
from fairseq.logging import metrics
from omegaconf import OmegaConf

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.user_code.guards import Guards
from fairseq_tpu.user_code.reads import Reads
from fairseq_tpu.user_code.snapshot import Snapshot

logger = logging.getLogger(__name__)
WEIGHT = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


class Holder(torch.nn.Module):
    shared = 1.0

    def __init__(self, held=None):
        super().__init__()
        self.held = held
        self.register_buffer("later", None)


def closure():
    weight = 1.0

    def access(new=None):
        nonlocal weight
        weight = new or weight
        return weight

    return access


def with_default(state=[1.0]):  # noqa: B006
    return state[0]


def nested(depth):
    return Namespace(inner=nested(depth - 1)) if depth else Namespace(inner=None, value=1.0)


def innermost(node):
    while node.inner:
        node = node.inner
    return node


def interpolated():
    return OmegaConf.create({"a": {"weight": "${b.rate}"}, "b": {"rate": 1.0}}).a


def set_global(value):
    global WEIGHT
    WEIGHT = value


class Reversed(torch.autograd.Function):
    scale = 1.0
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -Reversed.scale * grad)


def differentiate(unused):
    x = torch.ones(1, requires_grad=True)
    return torch.autograd.grad(Reversed.apply(x).sum(), x)[0].item()


@functools.lru_cache(maxsize=4)
def singleton():
    return {"weight": 1.0}


def set_first(held):
    held[0] = 2


def set_value(held):
    held.value = 2.0


def first(held):
    return float(held[0])


def value(held):
    return held.value


KEPT = Namespace(value=1.0)
WATCHED = {
    "a large array": (lambda: np.ones(100_000), first, set_first),
    "a large dict": (lambda: dict.fromkeys(range(5000), 1.0), first, set_first),
    "a large list": (lambda: [1.0] * 5000, first, set_first),
    "a deque": (lambda: collections.deque([1.0]), first, set_first),
    "a counter": (collections.Counter, first, set_first),
    "an array of the standard library": (lambda: array.array("d", [1]), first, set_first),
    "a tensor, through data": (lambda: torch.ones(9), first, lambda x: x.data.mul_(2)),
    "a tensor, through NumPy": (lambda: torch.ones(9), first, lambda x: set_first(x.numpy())),
    "a set": (set, len, lambda x: x.add(1)),
    "slots": (Slotted, value, set_value),
    "a tuple of objects": (lambda: (Slotted(),), lambda x: x[0].value, lambda x: set_value(x[0])),
    "a closure": (closure, lambda x: x(), lambda x: x(2.0)),
    "a partial": (
        lambda: functools.partial(value, Slotted()),
        lambda x: x(),
        lambda x: set_value(x.args[0]),
    ),
    "a bound method": (lambda: {0: 1.0}.get, lambda x: x(0), lambda x: set_first(x.__self__)),
    "a deep chain": (
        lambda: nested(20),
        lambda x: innermost(x).value,
        lambda x: set_value(innermost(x)),
    ),
    "a computed name": (
        lambda: Namespace(weight_7=1.0),
        lambda x: getattr(x, f"weight_{3 + 4}"),
        lambda x: vars(x).update(weight_7=2.0),
    ),
    "a new attribute": (Namespace, lambda x: hasattr(x, "value"), set_value),
    "a global": (lambda: set_global(1.0), lambda x: WEIGHT, lambda x: set_global(2.0)),
    "a default": (
        lambda: with_default,
        lambda x: x(),
        lambda x: set_first(x.__defaults__[0]),
    ),
    "a class": (Holder, lambda x: x.shared, lambda x: setattr(Holder, "shared", x.shared + 1)),
    "a buffer that was None": (
        Holder,
        lambda x: x.later is None,
        lambda x: setattr(x, "later", torch.ones(1)),
    ),
    "a rate that only torch reads": (
        lambda: torch.nn.Dropout(0.0),
        lambda x: x(torch.ones(1)).item(),
        lambda x: setattr(x, "p", 1.0),
    ),
    "a backward pass": (
        lambda: Reversed,
        differentiate,
        lambda x: setattr(x, "scale", x.scale + 1),
    ),
    "a config that refers to another": (
        interpolated,
        lambda x: x.weight,
        lambda x: setattr(x._parent.b, "rate", 2.0),
    ),
    "a weak reference": (lambda: weakref.ref(KEPT), lambda x: x().value, lambda x: set_value(x())),
    "a memoised object": (singleton, lambda x: singleton()["weight"], lambda x: x.update(weight=2)),
    "a dictionary": (Dictionary, len, lambda x: x.add_symbol("new")),
    "the environment": (
        lambda: os.environ.pop("GUARDED", None),
        lambda x: os.environ.get("GUARDED"),
        lambda x: os.environ.update(GUARDED="1"),
    ),
    "fairseq's meters": (
        lambda: metrics.log_scalar("guarded", 1, weight=0),
        lambda x: metrics.get_meter("default", "guarded").val,
        lambda x: metrics.log_scalar("guarded", 2, weight=0),
    ),
}
BEYOND_A_SNAPSHOT = (
    *("a memoised object", "a dictionary", "the environment", "fairseq's meters"),
    "a config that refers to another",
)


def guards_after(read, root):
    reads = Reads()
    with reads.noting():
        found = (lambda: read(root.held))()
    return Guards(reads, [root, read], []), found


@pytest.mark.parametrize("name", WATCHED)
def test_a_change_is_noticed_and_can_be_taken_back(name):
    make, read, change = WATCHED[name]
    root = Holder(make())
    root.unread = 1
    guards, before = guards_after(read, root)
    root.unread = 2
    assert guards.changed() is None
    snapshot = Snapshot([root])
    change(root.held)
    assert read(root.held) != before
    assert guards.changed()
    if name not in BEYOND_A_SNAPSHOT:
        assert snapshot.forget_tensors() or name == "a buffer that was None"
        snapshot.restore()
        assert read(root.held) == before


def imports_the_clock(unused):
    from time import monotonic

    return monotonic()


UNWATCHABLE = {
    "the clock": (None, lambda x: time.time()),
    "the date": (None, lambda x: datetime.datetime.now()),
    "an import": (None, imports_the_clock),
    "a file": (None, lambda x: np.load(x / "weights.npy")),
    "a path": (None, lambda x: (x / "weights.npy").exists()),
    "an iterator": (itertools.count(), lambda x: next(x)),
    "a generator": ((n for n in range(9)), lambda x: next(x)),
    "a random generator": (random.Random(1), lambda x: x.random()),
    "one of NumPy's": (np.random.default_rng(1), lambda x: x.random()),
    "NumPy's own": (None, lambda x: np.random.rand()),
    "a fresh one": (None, lambda x: np.random.default_rng().random()),
    "torch's seed": (None, lambda x: torch.initial_seed()),
    "a thread's values": (threading.local(), lambda x: getattr(x, "value", 1)),
    "all attributes": (Namespace(value=1), lambda x: sum(vars(x).values())),
    "their dict": (Namespace(value=1), lambda x: sum(x.__dict__.values())),
    "a copy": (Namespace(value=1), lambda x: copy.copy(x)),
    "a getter": (Namespace(value=1), lambda x: operator.attrgetter("val" + "ue")(x)),
    "objects in an array": (np.array([Slotted()]), lambda x: x[0].value),
}


@pytest.mark.parametrize("name", UNWATCHABLE)
def test_what_cannot_be_watched_is_always_outdated(name, tmp_path):
    held, read = UNWATCHABLE[name]
    np.save(tmp_path / "weights.npy", np.ones(1))
    root = Holder(tmp_path if held is None else held)
    assert guards_after(lambda unused: read(root.held), root)[0].changed()


def ordinary(held):
    logger.debug("a line")
    if held.verbose:
        print(time.time(), random.random(), file=sys.stderr)
    x = torch.nn.functional.softmax(torch.ones(2, dtype=torch.float32), dim=0)
    sample = copy.deepcopy({"target": x})
    return math.log(np.prod(sample["target"].shape)) * getattr(held, "weight", 1)


def test_ordinary_code_is_replayed():
    held = Namespace(verbose=False, log=sys.stderr, steps=itertools.count())
    guards, _ = guards_after(ordinary, Holder(held))
    next(held.steps)
    assert guards.changed() is None
    held.verbose = True
    assert guards.changed() == "Namespace.verbose"


@pytest.mark.parametrize(
    ("held", "advance"),
    [
        (itertools.count(), next),
        (iter([1, 2]), next),
        (random.Random(1), lambda x: x.random()),
        (np.random.default_rng(1), lambda x: x.random()),
        (torch.Generator(), lambda x: torch.rand(1, generator=x).item()),
        ([1, 2, 3], lambda x: (x.pop(), x.pop(), x.pop(), x.append(4))),
    ],
)
def test_a_trial_run_leaves_no_trace(held, advance):
    root = Holder(held)
    with Snapshot([root]):
        drawn = advance(root.held)
    assert advance(root.held) == drawn


def test_a_generator_that_cannot_be_set_back_is_refused():
    root = Holder(n for n in range(9))
    with pytest.raises(UnsupportedError, match=r"generator Holder\.held"), Snapshot([root]):
        next(root.held)
