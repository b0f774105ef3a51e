"""Run `fairseq-train` up to its first update, without weights, and record the update's graphs.

It runs in a process of its own: `python -m fairseq_tpu.planning.tracer FOLDER DEVICES MODE ARGS`.
MODE is the platform to lower for, or `shapes` for no graphs.
"""

import json
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import fairseq_cli.train
import torch
from fairseq import tasks
from fairseq.trainer import Trainer
from torch.overrides import TorchFunctionMode

import fairseq_tpu
from fairseq_tpu.config import job
from fairseq_tpu.data.batching.search_shapes import SearchShape
from fairseq_tpu.patches import replaced
from fairseq_tpu.step.building import fillers, graphs_of
from fairseq_tpu.step.update import GRADIENT, WHOLE_UPDATE
from fairseq_tpu.training import launch
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.user_code.places import Substitution, registered_places
from fairseq_tpu.xla.exports import Exported, ExportingDevices
from fairseq_tpu.xla.hosts import Hosts


class _StayWithoutData(TorchFunctionMode):
    """fairseq moves weights to the CPU to initialise them, and again to train them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.cpu, torch.Tensor.to) and args[0].is_meta:
            return args[0]
        return func(*args, **(kwargs or {}))


def _emptied(model: torch.nn.Module) -> torch.nn.Module:
    """`torch.FloatTensor` ignores the default device, and such a weight stacks with no other."""
    filled = [weight for weight in model.parameters() if not weight.is_meta]
    empty = [torch.nn.Parameter(x.to("meta"), x.requires_grad) for x in filled]
    Substitution(registered_places([model]), filled, empty)
    return model


def _without_weights(setup_task: Callable[..., Any]) -> Callable[..., Any]:
    def setup(cfg: Any) -> Any:
        task = setup_task(cfg)
        build_model = task.build_model

        def build(*args: Any, **kwargs: Any) -> Any:
            with torch.device("meta"), _StayWithoutData():
                return _emptied(build_model(*args, **kwargs))

        task.build_model = build
        return task

    return setup


class _Tracer(XlaTrainer):
    folder: Path
    shapes_only: bool
    devices: ExportingDevices

    def __init__(self, *args: Any) -> None:
        with _StayWithoutData():
            super().__init__(*args)

    def resume(self, stock_load: Callable[..., Any], cfg: Any, **options: Any) -> Any:
        return None, self.get_train_iterator(epoch=1)

    def begin_epoch(self, epoch: int) -> None:
        if self.shapes_only:
            self.builder = self.new_builder([])
            self.builder.choose_layouts(self.planners(), 0).raise_any()
        else:
            self.move_to_devices()
        choice = self.builder.choices[0]
        usage = choice.planner.usage(choice.layout)
        shapes = sorted(
            usage.micro_steps, key=lambda shape: (shape.slots, shape.lengths), reverse=True
        )
        assert self.train_iterator is not None
        report: dict[str, Any] = {
            "replicas": self.replicas,
            "max_tokens": self.cfg.dataset.max_tokens,
            "update_freq": self.cfg.optimization.update_freq[0],
            "micro_steps": -(-self.replicas // self.devices.count),
            "steps_per_epoch": len(self.train_iterator),
            "real_share": usage.real_share,
            "real_share_with_filler": usage.real_share_with_filler,
            "shapes": [
                {
                    "shape": str(shape),
                    "rows": shape.rows,
                    "length": max(shape.lengths),
                    "steps": usage.micro_steps[shape],
                }
                for shape in shapes
            ],
            "row_multiple": choice.layout.limits.row_multiple,
        }
        if not self.shapes_only:
            report |= self._record({entry["shape"]: entry for entry in report["shapes"]})
        (self.folder / "job.json").write_text(json.dumps(report))
        sys.exit(0)

    def _bytes(self, arrays: list[Any], splits: Sequence[int | None]) -> int:
        """On each device."""
        shares = (1 if split is None else self.devices.count for split in splits)
        sizes = (x.size * x.dtype.itemsize for x in arrays)
        return sum(size // share for size, share in zip(sizes, shares, strict=True))

    def _kept(self, exported: Exported, name: str, stem: str) -> dict[str, Any]:
        (path := self.folder / f"{stem}.jax").write_bytes(exported.content)
        return {"name": name, "file": str(path), "options": exported.options}

    def _record_generation(self, held: int) -> list[dict[str, Any]]:
        """`held` is what training keeps on each device meanwhile."""
        if self.bleu is None or (decoding := self.bleu.on_devices) is None:
            return []
        graphs: list[dict[str, Any]] = []
        seen: set[SearchShape] = set()
        with decoding.engine.gathered():
            (model,) = decoding.engine.models
            weights = model.weights
            read = self._bytes(weights.copies or weights.trained, weights.splits)
            # An upper bound: the weights that a graph reads are among its arguments too.
            other = held + read * bool(weights.copies or weights is not self.forward.weights)
            for subset in self.bleu.subsets:
                sentences = decoding.rows_of(self.bleu.calls(subset))
                waiting = decoding.search.waiting_bytes(sentences)
                for shape in sorted(set(decoding.search.shapes_for(sentences)) - seen):
                    seen.add(shape)
                    self.devices.exported.clear()
                    decoding.search.dry_run(sentences, shape)
                    for exported in self.devices.exported:
                        graph = self._kept(
                            exported, f"{exported.name} {shape}", f"generation{len(graphs)}"
                        )
                        graphs.append(graph | {"other_bytes": other + waiting})
        return graphs

    def _record(self, entries: dict[str, Any]) -> dict[str, Any]:
        static = self.forward.static
        self.forward.num_updates = max([0, *static.phase_starts])  # Unfrozen, which needs the most.
        graphs: list[dict[str, Any]] = []
        training, *validation = self.builder.choices
        for number, (_, filler) in enumerate(graphs_of(self.devices, training)):
            self.get_model().train()
            self.updater.update([self.forward.upload(filler)], dry_run=True)
            # A graph with a branch for each shape goes by the largest, which is traced last.
            entries[shape := str(filler.shapes[0])]["model_flops"] = static.flops
            for exported in self.devices.exported:
                has_shape = exported.name in (WHOLE_UPDATE, GRADIENT)
                if has_shape or not number:
                    name = shape if has_shape else exported.name
                    graphs.append(self._kept(exported, name, str(len(graphs))))
            self.devices.exported.clear()
        for largest, filler in (next(fillers(self.devices, choice)) for choice in validation):
            # Without a backward pass, only a much larger batch can need more memory.
            if largest.slots > 2 * max(shape.slots for shape in training.layout.shapes):
                self.get_model().eval()
                self.forward.start_evaluation(self.forward.upload(filler).micro_steps[0])
                graphs.append(self._kept(self.devices.exported[0], "validation", "validation"))
        weights, state = self.forward.weights, self.updater.optimizer.state
        slots = self._bytes(state.slots, state.stacks.splits)
        unread = slots + self._bytes(weights.trained, weights.stacks.splits) * bool(weights.copies)
        sums = 0 if self.settings.one_graph else self._bytes(weights.trained, weights.splits)
        for graph in graphs:
            beside = {"validation": unread + sums, "the optimizer": 0}
            graph["other_bytes"] = beside.get(graph["name"], unread * bool(sums))
        held = slots + sums + self._bytes(weights.trained, weights.stacks.splits)
        graphs += self._record_generation(held)
        return {
            "graphs": graphs,
            "weights": sum(
                math.prod(weight.shape)
                for weight in (*self.forward.weights.trained, *static.tables)
            ),
            "optimizer_bytes": slots,
            "settings": {
                **vars(self.settings),
                "recomputes": bool(static.recomputed),
                "tables": bool(static.tables),
            },
        }


def main(folder: Path, devices: int, mode: str, words: list[str]) -> None:
    def start(cfg: Any) -> Any:
        settings = job.take_xla_settings(cfg)
        job.settle_replicas(cfg, devices)
        job.set_everywhere(cfg, distributed_world_size=devices, save_dir=str(folder))
        job.set_everywhere(
            cfg, tensorboard_logdir=None, wandb_project=None, aim_repo=None, log_file=None
        )
        return ExportingDevices(devices, mode), settings, Hosts()

    fairseq_tpu.activate()
    _Tracer.folder, _Tracer.shapes_only = folder, mode == "shapes"
    sys.argv = ["fairseq-train", *words, "--tpu"]
    with (
        replaced(launch, "start_xla", start),
        replaced(tasks, "setup_task", _without_weights(tasks.setup_task)),
        replaced(fairseq_cli.train, Trainer.__name__, _Tracer),
    ):
        fairseq_cli.train.cli_main()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4:])
