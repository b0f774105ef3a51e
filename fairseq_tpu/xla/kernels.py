"""Put functions of ours in the place of torch_xla's lowerings."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch


def override(kernels: Mapping[str, Callable[..., Any]]) -> object:
    """By their names in `aten`. They last as long as the result, and autograd sees into them."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradXLA")
    return library
