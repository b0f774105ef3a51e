"""Validate one group on the devices, and add what only the host can count."""

from typing import Any

import numpy as np

from fairseq_tpu.feeding.groups import Group
from fairseq_tpu.step.forward import Forward
from fairseq_tpu.training.hosts import Hosts


def validate_group(
    forward: Forward, group: Group, task: Any, host_model: Any, hosts: Hosts
) -> list[dict[str, Any]]:
    """Logging outputs as from the stock criterion; the first has the sums of all batches."""
    tally: Any = 0
    on_host = []
    for turn, replicas in zip(group.turns, group.replicas, strict=True):
        part, details = forward.evaluate(turn)
        tally = tally + part
        for device, replica in enumerate(replicas if details else ()):
            if (sample := group.samples[replica]) is not None:
                own = [detail[device] for detail in details]
                on_host.append(forward.objective.host_statistics(sample, own))
    if getattr(task.cfg, "eval_bleu", False):
        for sample in filter(None, group.samples.values()):
            logged = task.valid_step(sample, host_model, forward.objective.criterion)[2]
            on_host.append({key: value for key, value in logged.items() if key.startswith("_bleu")})
    outputs = forward.logging_outputs(forward.totals(tally))
    plain = {key: np.asarray(value).tolist() for key, value in _add_up(on_host).items()}
    outputs[0].update(_add_up(hosts.gather(plain)))
    return outputs


def _add_up(parts: list[dict[str, Any]]) -> dict[str, Any]:
    sums: dict[str, Any] = {}
    for part in parts:
        for key, value in part.items():
            sums[key] = sums.get(key, 0) + (np.array(value) if isinstance(value, list) else value)
    return sums
