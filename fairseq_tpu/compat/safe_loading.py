"""Load checkpoints with torch's safe loader, allowing the plain data that fairseq stores."""

import argparse
import collections
import functools
import os
import pickle
import re
import typing
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from fairseq.data import Dictionary
from fairseq.logging import meters
from omegaconf import DictConfig, ListConfig, base, nodes

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving.catalog import refuse_other_formats

OPT_IN = "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"
_METERS = (meters.AverageMeter, meters.StopwatchMeter, meters.SumMeter, meters.TimeMeter)
_CONFIG_PARTS = (
    *(DictConfig, ListConfig, base.ContainerMetadata, base.Metadata),
    *(nodes.AnyNode, nodes.BooleanNode, nodes.FloatNode, nodes.IntegerNode, nodes.StringNode),
    *(bool, dict, float, int, list, str, (typing.Any, "typing.Any")),
)
"""A config that was saved as omegaconf's objects, which name the types of their values."""


def _allow_list() -> list[Any]:
    array_builders: list[Any] = [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
    number_codes = "?" + np.typecodes["AllInteger"] + np.typecodes["Float"]
    return [
        argparse.Namespace,
        collections.defaultdict,
        Dictionary,
        *_METERS,
        # Where they lay until 2020.
        *((meter, f"fairseq.meters.{meter.__name__}") for meter in _METERS),
        *_CONFIG_PARTS,
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in number_codes},
        *array_builders,
        # The same functions, as NumPy 1 named them.
        *((builder, f"numpy.core.multiarray.{builder.__name__}") for builder in array_builders),
    ]


def _refusal(path: str, error: Exception) -> UsageError:
    try:
        names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        # That scan reads only the zip format; torch's message names the first class of any.
        names = re.findall(r"GLOBAL ([\w.]+)", str(error))[:1]
    problem = f"needs {', '.join(names)}, which" if names else "is damaged, or holds objects that"
    return UsageError(
        f"{path} {problem} torch's safe loader does not allow. Loading it could run any code. "
        f"If you trust the file, set {OPT_IN}=1 and run the command again."
    )


def with_allow_list(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def mended(*args: Any, **kwargs: Any) -> Any:
        already = torch.serialization.get_safe_globals()
        path = str(args[0] if args else kwargs.get("path", kwargs.get("fpath")))
        with torch.serialization.safe_globals([x for x in _allow_list() if x not in already]):
            try:
                return load(*args, **kwargs)
            except (pickle.UnpicklingError, IsADirectoryError, LookupError, TypeError) as error:
                refuse_other_formats(path)
                if isinstance(error, pickle.UnpicklingError):
                    raise _refusal(path, error) from None
                raise

    return mended


def trusting_peers(broadcast: Callable[..., Any]) -> Callable[..., Any]:
    """What one rank of a job sends another has been through the allow-list already."""

    @functools.wraps(broadcast)
    def mended(*args: Any, **kwargs: Any) -> Any:
        with mock.patch.dict(os.environ, {OPT_IN: "1"}):
            return broadcast(*args, **kwargs)

    return mended
