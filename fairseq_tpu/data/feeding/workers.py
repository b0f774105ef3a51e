"""How many processes make a host's batches, and what to do when they are too slow."""

import os
from dataclasses import dataclass

_MOST = 32
"""Each is forked at each epoch, and holds two groups."""
_SPARED_CORES = 2
"""For the thread that trains and the one that uploads."""


@dataclass(frozen=True)
class Workers:
    asked: int
    """`--num-workers`, which in fairseq holds for each GPU."""
    devices: int
    cores: int

    @classmethod
    def for_host(cls, asked: int, devices: int) -> "Workers":
        return cls(asked, devices, len(os.sched_getaffinity(0)))

    @property
    def count(self) -> int:
        scaled = min(self.asked * self.devices, self.cores - _SPARED_CORES, _MOST)
        return max(scaled, min(self.asked, self.cores))

    @property
    def advice(self) -> str:
        more = (Workers(n, self.devices, self.cores) for n in range(self.asked + 1, self.cores + 1))
        if better := next((workers for workers in more if workers.count > self.count), None):
            return (
                f"--num-workers {better.asked} would run {better.count} workers in place of "
                f"{self.count}"
            )
        return (
            f"--num-workers {self.asked} already takes all {self.cores} cores; put the data on a "
            "faster disk, or use a host with more cores"
        )
