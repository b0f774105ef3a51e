"""What a process has set up by the time that fairseq builds its trainer."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import distributed

from fairseq_tpu.config.job import XlaSettings
from fairseq_tpu.saving.lock import Lock
from fairseq_tpu.xla.devices import Devices
from fairseq_tpu.xla.hosts import Hosts


@dataclass
class Process:
    devices: Devices | None = None
    """None without `--tpu`."""
    settings: XlaSettings = field(default_factory=XlaSettings)
    hosts: Hosts = field(default_factory=Hosts)
    lock: Lock = field(default_factory=Lock)
    loop: Any = field(default_factory=lambda: sys.modules.get("fairseq_cli.train"))
    """The module with the training loop."""
    trainer: Any = None


def also_without_a_group(get_rank: Callable[[Any], int]) -> Callable[[Any], int]:
    return lambda group: get_rank(group) if distributed.is_initialized() else 0
