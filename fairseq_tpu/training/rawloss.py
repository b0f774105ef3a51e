"""RAWLOSS lines: the criterion's summed loss, before it is normalised."""

import sys
from collections.abc import Sequence

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.training.output import copy_to_log_files, write_whole


def is_due(options: PluginConfig, update: int) -> bool:
    return options.rawloss_interval > 0 and update % options.rawloss_interval == 0


def _line(update: int, loss: float, sample_size: float, device: str) -> str:
    return f"RAWLOSS @ {update} tensor({loss:.4f}, device='{device}') sample_size={sample_size:.0f}"


def print_update(
    options: PluginConfig,
    update: int,
    losses: Sequence[float],
    sample_sizes: Sequence[float],
    device: str,
) -> None:
    """`losses` and `sample_sizes` have an entry for each replica."""
    if not is_due(options, update):
        return
    lines = [_line(update, sum(losses), sum(sample_sizes), device)]
    if options.rawloss_per_replica:
        pairs = enumerate(zip(losses, sample_sizes, strict=True))
        lines = [f"{_line(update, *pair, device)} rank={rank}" for rank, pair in pairs]
    write_whole("\n".join(lines), sys.stdout)
    for line in lines:
        copy_to_log_files(line)
