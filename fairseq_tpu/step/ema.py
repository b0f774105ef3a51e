"""`--store-ema`: the moving average lies on the devices as the weights do."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fairseq_tpu.step.device_state import ModelState, Weights
from fairseq_tpu.xla.program import Named, Policy


class Average:
    def __init__(
        self, stock: Any, model: Any, weights: Weights, policy: Policy, begun: bool
    ) -> None:
        """Unless it has `begun`, it starts from the next update's weights, as fairseq's does."""
        self._stock, self._weights, self._begun = stock, weights, begun
        current, averaged = (x.state_dict(keep_vars=True) for x in (model, stock.get_model()))
        names = {id(x): name for name, x in current.items() if "version" not in name}
        # fairseq decays a tied weight once for each of its names.
        times = Counter(map(id, current.values()))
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
        stacks, fixed = weights.stacks.upload(self._host[:count]), self._host[count:]
        self._average = ModelState(stacks, weights.devices.upload(fixed), [])
        self._program = policy.program("the moving average", self._trace, weights.devices)

    def update(self, updates: int) -> None:
        stock = self._stock
        stock._set_decay(0 if updates < stock.config.ema_start_update else stock.config.ema_decay)
        stock.update_freq_counter = updates % stock.config.ema_update_freq
        if not (self._begun and stock.update_freq_counter):
            self.run(stock.get_decay() if self._begun else 0.0)
        self._begun = True

    def run(self, decay: float) -> None:
        weights, shares = self._weights, torch.from_numpy(1 - decay**self._times).float()
        current = ModelState(weights.trained, [weights.fixed[0][n] for n in self._fixed], [])
        arguments = {"current": current, "one_minus_decay": shares}
        self._average = self._program(arguments, {"average": self._average})["average"]

    def _trace(self, average: ModelState, current: ModelState, one_minus_decay: Tensor) -> Named:
        def moved(old: Tensor, new: Tensor, share: Tensor) -> Tensor:
            return old + share * (new - old)

        stacks = self._weights.stacks
        of_stacks = [pick(one_minus_decay) for pick in stacks.pickers(whole=True)]
        trained = list(map(moved, average.trained, current.trained, of_stacks))
        of_fixed = (one_minus_decay[stacks.count + n] for n in range(len(self._fixed)))
        fixed = list(map(moved, average.fixed, current.fixed, of_fixed))
        return {"average": ModelState(trained, fixed, [])}

    def copy_to_host(self) -> None:
        values = self._weights.stacks.download(self._average.trained)
        values += self._weights.devices.download(self._average.fixed)
        for tensor, value in zip(self._host, values, strict=True):
            tensor.data = value.reshape(tensor.shape)
        if self._stock.config.ema_fp32:
            self._stock.fp32_params = dict(self._stock.get_model().state_dict())
