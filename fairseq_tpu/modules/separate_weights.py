"""Weights that a family takes out of the module tree, to lay out and update them itself."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fairseq_tpu.errors import UnsupportedError
from fairseq_tpu.xla.devices import Array, Devices
from fairseq_tpu.xla.program import Policy


class SeparateWeights:
    """Those of a model that has none. A pass may set `static.separate` to a subclass."""

    def __init__(self) -> None:
        self.tensors: list[Array] = []
        """On the devices."""

    def move_to(self, devices: Devices, group_size: int, policy: Policy) -> None:
        if group_size > 1:
            raise UnsupportedError(
                "--tpu-model-parallel-group-len shards embedding bags, and needs --optimizer sgd "
                "without --momentum, --weight-decay or --clip-norm; otherwise use --ddp-backend "
                "fully_sharded"
            )

    def look_up(self, tensors: Sequence[Tensor], inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """In a trace: further inputs for one replica, whose gradients `update` will get."""
        return {}

    def update(self, micro_step: dict[str, Any], gradients: dict[str, Array], rate: Array) -> None:
        """Called for each micro-step, after the optimizer. `rate` includes the gradient's scale."""

    def copy_to_host(self) -> None:
        pass
