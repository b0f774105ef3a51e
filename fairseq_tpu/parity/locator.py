"""Find the first module whose output or gradient on XLA is not the stock model's.

It takes one example: alone for the stock model, and in its padded shape on XLA.
It runs in a process of its own: `python -m fairseq_tpu.parity.locator RESULT TOLERANCE ARGS`.
"""

import contextlib
import json
import sys
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import fairseq_cli.train
import numpy as np
import torch
from torch import Tensor

import fairseq_tpu
from fairseq_tpu.data.batching.shapes import Shape
from fairseq_tpu.data.batching.steps import Batch
from fairseq_tpu.data.feeding.groups import unpack_counts, with_counts
from fairseq_tpu.family import make_static
from fairseq_tpu.modules.static_model import Allows, Settings
from fairseq_tpu.operations.conditions import Conditions
from fairseq_tpu.patches import replaced
from fairseq_tpu.step import scoring
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.xla.nests import map_arrays
from fairseq_tpu.xla.program import Named, Policy
from fairseq_tpu.xla.tracing import enter, leave

Tensors = dict[str, Tensor]


@contextlib.contextmanager
def _recording(model: Any) -> Iterator[Tensors]:
    """Each module's first output, in the order in which the modules finish."""
    outputs: Tensors = {}

    def record(name: str, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) else output
        if torch.is_tensor(output) and output.is_floating_point():
            outputs.setdefault(name, output.detach().clone())

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_hook(lambda _, __, y, name=name: record(name, y))
            )
        yield outputs


def _difference(stock: Tensor, ours: Tensor, floor: float = 1e-12) -> float | None:
    """Padding lies at the end of each axis. None if the two do not hold the same thing."""
    if stock.dim() != ours.dim() or any(
        a > b for a, b in zip(stock.shape, ours.shape, strict=True)
    ):
        return None
    gap = (ours[tuple(map(slice, stock.shape))].float() - stock).norm()
    return float(torch.nan_to_num(gap / max(float(stock.norm()), floor), nan=1e30))


class _Locator(XlaTrainer):
    result: Path
    tolerance: float

    def _on_host(self, source: Any, sample: Any) -> tuple[Tensors, Tensors]:
        model, plain = self.get_model(), SimpleNamespace(backward=Tensor.backward)
        with _recording(model) as outputs, source.for_stock_model(sample) as sample:
            self.task.train_step(sample, model, self.criterion, plain, self.get_num_updates())
        return outputs, {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    def _on_xla(self, arrays: dict[str, Any], longest: int) -> tuple[Tensors, Tensors]:
        dtype = torch.bfloat16 if self.settings.bf16 else torch.float32
        around = Allows.NOTHING if self.objective.logs else Allows.ALL
        static = make_static(
            self.get_model(),
            Settings(dtype, longest, self.options.pack, self.objective.masked_lm, around=around),
        )
        arrays |= {name: x.numpy() for name, x in static.knobs_at(self.get_num_updates()).items()}
        arrays["gates"] = np.ones(1 + len(static.gates), np.float32)
        self._rewritten = dict(static.root.named_modules())
        static.updates = self.get_num_updates()
        names = [name for name, weight in static.root.named_parameters() if weight.requires_grad]
        originals = [*static.trained(), *static.fixed()]

        def score(weights: list[Tensor], inputs: Tensors) -> Named:
            weights = enter(weights)
            trained = [weight.requires_grad_() for weight in weights[: len(names)]]
            with (
                static.given(originals, weights, unpack_counts(enter(inputs))),
                _recording(static.root) as outputs,
            ):
                loss = scoring.score(static, self.objective, static.inputs, Conditions())["loss"]
                found = torch.autograd.grad(loss, trained, allow_unused=True)
            grads = {name: x for name, x in zip(names, found, strict=True) if x is not None}
            return leave({"outputs": OrderedDict(outputs), "grads": grads}, None)

        inputs = map_arrays(lambda x: torch.from_numpy(np.asarray(x)), arrays)
        program = Policy().program("one example", score, self.devices)
        found = self.devices.download(program({"weights": originals, "inputs": inputs}))
        return found["outputs"], found["grads"]

    def _comparable(self, name: str, stock: Tensor, ours: Tensor) -> Tensor:
        marks = vars(self._rewritten[name])
        stock = stock.transpose(0, 1) if marks.get("is_batch_major") else stock
        return stock[tuple(map(slice, ours.shape))] if marks.get("sees_windows") else stock

    def _first_fault(self) -> dict[str, Any] | None:
        planner = self.planners()[0]
        survey, steps = planner.splits[0]
        packed = self.options.pack
        batch = Batch(steps.examples_in(range(1))[:1], np.zeros(1, np.int64) if packed else None)
        longest = planner.limits.padded_lengths(planner.histogram.longest.max(axis=0))
        shape = Shape(1 if self.objective.logs else 2, longest)
        sample = survey.source.collate(batch, shape, (0,))
        stock_outputs, stock_grads = self._on_host(survey.source, sample)
        outputs, grads = self._on_xla(
            with_counts(survey.source, sample, batch, shape)[0], max(shape.lengths)
        )

        found = [
            ("output", name, _difference(self._comparable(name, y, outputs[name]), outputs[name]))
            for name, y in stock_outputs.items()
            if name in outputs
        ]
        # A wrong gradient spreads to all modules before it, so the last one is nearest to the
        # fault.
        order = {name: place for place, name in enumerate(outputs)}
        typical = float(torch.stack([grad.norm() for grad in stock_grads.values()]).median())
        for name in sorted(stock_grads, key=lambda name: -order.get(name.rpartition(".")[0], -1)):
            ours = grads.get(name, torch.zeros_like(stock_grads[name]))
            found.append(
                ("gradient", name.rpartition(".")[0], _difference(stock_grads[name], ours, typical))
            )
        faults = (entry for entry in found if (entry[2] or 0) > self.tolerance)
        return next(
            (dict(zip(("part", "module", "difference"), f, strict=True)) for f in faults), None
        )

    def begin_epoch(self, epoch: int) -> None:
        self.result.write_text(json.dumps(self._first_fault()))
        sys.exit(0)


if __name__ == "__main__":
    fairseq_tpu.activate()
    _Locator.result, _Locator.tolerance = Path(sys.argv[1]), float(sys.argv[2])
    sys.argv[1:] = sys.argv[3:]
    with replaced(fairseq_cli.train, "Trainer", _Locator):
        fairseq_cli.train.cli_main()
