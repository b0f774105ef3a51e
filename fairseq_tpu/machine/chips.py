"""This machine's TPU chips, TPU generations, and Cloud TPU's names for their slices."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq_tpu.errors import UsageError

GIB = 2**30
_PLANES = {1: "1x1", 4: "2x2", 8: "2x4", 16: "4x4", 32: "4x8", 64: "8x8", 128: "8x16", 256: "16x16"}
_CUBES = {4: "2x2x1", 8: "2x2x2", 16: "2x2x4", 32: "2x4x4", 64: "4x4x4", 128: "4x4x8", 256: "4x8x8"}
_GOOGLE = 0x1AE0
# Google's network and disk controllers have the same vendor, so the device matters too.
_TPU_MODELS = {0x27, 0x56, 0x5E, 0x62, 0x63, 0x6F, 0x76}


def count_tpu_chips(pci_devices: Path = Path("/sys/bus/pci/devices")) -> int:
    """JAX can count them too, but its environment has to be set before it is imported."""
    return sum(
        int(vendor.read_text(), 16) == _GOOGLE
        and int(vendor.with_name("device").read_text(), 16) in _TPU_MODELS
        for vendor in pci_devices.glob("*/vendor")
    )


@dataclass(frozen=True)
class Generation:
    peak_flops: float
    """In bf16, per device."""
    memory: int
    """What the compiler lets a program use, per device."""
    grids: dict[int, str]
    """By the number of chips."""
    cores_in_name: int = 1
    """`v4-8` counts cores, of which a chip has 2; `v5e-8` counts chips."""
    devices_per_chip: int = 1
    options: dict[str, Any] = field(default_factory=dict)


_MEGACORE = {"chip_config_name": "megacore"}
GENERATIONS = {
    "v3": Generation(
        123e12 / 2,
        int(15.48 * GIB),
        {n: g for n, g in _PLANES.items() if n not in (1, 8)},
        2,
        2,
    ),
    "v4": Generation(275e12, int(30.75 * GIB), _CUBES, 2, options=_MEGACORE),
    "v5e": Generation(197e12, int(15.75 * GIB), _PLANES),
    "v5p": Generation(459e12, int(95.74 * GIB), _CUBES, 2),
    "v6e": Generation(918e12, int(31.25 * GIB), _PLANES),
}


def generation_of(device_kind: str) -> str:
    """From JAX's name for a device, such as `TPU v5 lite`. The CPU has none."""
    name = device_kind.removeprefix("TPU").strip().replace(" lite", "e")
    return {"v5": "v5p"}.get(name, name) if device_kind.startswith("TPU") else ""


def peak_flops(generation: str) -> float | None:
    """None for a chip that we do not know, rather than a guess."""
    known = GENERATIONS.get(generation)
    return known.peak_flops if known else None


@dataclass(frozen=True)
class Topology:
    name: str
    generation: Generation
    devices: int
    compiler_name: str
    compiler_options: dict[str, Any]


def parse_topology(name: str) -> Topology:
    found = re.fullmatch(r"(\w+)-([0-9]+)", name.lower().replace("v5litepod", "v5e"))
    if not found or found[1] not in GENERATIONS:
        raise UsageError(
            f"--topology {name} is unknown; name one of {', '.join(GENERATIONS)}, as in v5e-8"
        )
    generation = GENERATIONS[found[1]]
    chips, odd = divmod(int(found[2]), generation.cores_in_name)
    if odd or chips not in generation.grids:
        names = (f"{found[1]}-{n * generation.cores_in_name}" for n in generation.grids)
        raise UsageError(f"--topology {name} is no slice; there are {', '.join(names)}")
    options = {**generation.options, **({"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {})}
    grid = f"{found[1]}:{generation.grids[chips]}"
    return Topology(name, generation, chips * generation.devices_per_chip, grid, options)
