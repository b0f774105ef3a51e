"""`--store-ema`: the moving average lies on the devices as the weights do."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.step.device_state import Weights
from fairseq_tpu.xla.program import Policy


class Average:
    def __init__(
        self, stock: Any, model: Any, weights: Weights, policy: Policy, begun: bool
    ) -> None:
        """Unless it has `begun`, it starts from the next update's weights, as fairseq's does."""
        self._stock, self._weights, self._begun = stock, weights, begun
        own, averaged = (x.state_dict(keep_vars=True) for x in (model, stock.get_model()))
        names = {id(x): name for name, x in own.items() if "version" not in name}
        # fairseq decays a tied weight once for each of its names.
        times = Counter(map(id, own.values()))
        self._fixed = [
            index
            for index, x in enumerate(weights.host_fixed)
            if id(x) in names and x.is_floating_point()
        ]
        sources = [*weights.host_trained, *(weights.host_fixed[index] for index in self._fixed)]
        self._host = [averaged[names[id(x)]] if id(x) in names else x.clone() for x in sources]
        count = weights.stacks.count
        self._times = np.array(
            [times[id(sources[n])] for n in weights.stacks.order]
            + [times[id(x)] for x in sources[count:]]
        )
        self._tensors = weights.stacks.upload(self._host[:count])
        self._tensors += weights.devices.upload([torch.atleast_1d(x) for x in self._host[count:]])
        self._program = policy.program("the moving average", self._trace, weights.devices)

    def update(self, updates: int) -> None:
        stock = self._stock
        stock._set_decay(0 if updates < stock.config.ema_start_update else stock.config.ema_decay)
        stock.update_freq_counter = updates % stock.config.ema_update_freq
        if not (self._begun and stock.update_freq_counter):
            self.run(stock.get_decay() if self._begun else 0.0)
        self._begun = True

    def run(self, decay: float) -> None:
        weights = self._weights
        (news,) = weights.devices.upload([torch.from_numpy(1 - decay**self._times).float()])
        current = [*weights.trained, *(weights.fixed[0][index] for index in self._fixed)]
        self._tensors = self._program(current, {"news": news}, used_up=self._tensors)

    def _trace(self, tensors: list[Tensor], inputs: dict[str, Tensor]) -> list[Tensor]:
        stacks, news, count = self._weights.stacks, inputs["news"], len(tensors) // 2
        shares = [*(own(news) for own in stacks.pickers(whole=True)), *news[stacks.count :]]
        splits = [*stacks.splits, *[None] * len(self._fixed)]
        return [
            self._weights.devices.lay_out(old + share * (new - old), split)
            for new, old, share, split in zip(
                tensors[:count], tensors[count:], shares, splits, strict=True
            )
        ]

    def copy_to_host(self) -> None:
        weights, count = self._weights, len(self._weights.trained)
        values = weights.stacks.download(self._tensors[:count])
        values += weights.devices.download(self._tensors[count:])
        for tensor, value in zip(self._host, values, strict=True):
            tensor.data = value.reshape(tensor.shape)
        if self._stock.config.ema_fp32:
            self._stock.fp32_params = dict(self._stock.get_model().state_dict())
