"""Validate one group on the devices, and add what only the host can count."""

from typing import Any

import numpy as np
from torch.utils import _pytree as pytree

from fairseq_tpu.data.feeding.groups import Group
from fairseq_tpu.data.sources.source import Source
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.xla.hosts import Hosts

Validated = tuple[list[dict[str, Any]], float]
"""Logging outputs as from the stock criterion, and their sample size."""


def validate_group(
    forward: Forward, group: Group, hosts: Hosts, counted: dict[str, Any] | None = None
) -> Validated:
    """`counted` is this host's part of further statistics."""
    metric_sums: Any = 0
    logs: list[Any] = []
    on_host = [counted or {}]
    if forward.has_own_code:
        forward.static.original.eval()
        forward.objective.criterion.eval()
    restore = forward.restorer(training=False)
    for micro_step, samples in zip(group.micro_steps, group.samples, strict=True):
        restore()
        part, details, its_logs = forward.evaluate(micro_step, forward.micro_step_of(samples))
        metric_sums, logs = metric_sums + part, logs + its_logs
        for device, sample in enumerate(samples.values()):
            if sample is not None and details:
                of_device = [detail[device] for detail in details]
                on_host.append(forward.objective.host_statistics(sample, of_device))
    totals = forward.totals(metric_sums)
    outputs = forward.logging_outputs(totals, logs)
    plain = {key: np.asarray(value).tolist() for key, value in _add_up(on_host).items()}
    for first in outputs[:1]:
        first.update(_add_up(hosts.gather(plain)))
    return outputs, totals["sample_size"]


def validate_on_host(
    group: Group, source: Source, task: Any, model: Any, criterion: Any, hosts: Hosts
) -> Validated:
    """A task's own valid_step may do anything with the model, so it gets the host's."""
    criterion.eval()
    results = []
    for sample in (sample for _, sample in group.by_replica() if sample):
        with source.for_stock_model(sample) as plain:
            results.append(task.valid_step(plain, model, criterion)[1:])
    if hosts.count > 1:
        plain = pytree.tree_map(lambda x: x.tolist() if hasattr(x, "tolist") else x, results)
        results = [result for of_host in hosts.gather(plain) for result in of_host]
    return [logged for _, logged in results], sum(float(size) for size, _ in results)


def _add_up(parts: list[dict[str, Any]]) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            sums[key] = sums.get(key, 0) + (np.array(value) if isinstance(value, list) else value)
    return sums
