"""Spare each test run a second of omegaconf's, while fairseq composes its config.

To copy a node, omegaconf 2.0 copies its parents too, and then attaches the copy elsewhere.
"""

import copy
from types import SimpleNamespace
from unittest import mock

from fairseq.dataclass import utils
from omegaconf import basecontainer


def _without_parent(node):
    parent = vars(node).get("_parent") if hasattr(node, "__dict__") else None
    return copy.deepcopy(node, {id(parent): parent})


def install():
    quick = SimpleNamespace(copy=copy.copy, deepcopy=_without_parent)
    utils.compose = mock.patch.object(basecontainer, "copy", quick)(utils.compose)
