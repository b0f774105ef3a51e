"""What has to happen around the import of fairseq and of hydra."""

import dataclasses
import importlib
import logging
import pkgutil
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

from fairseq_tpu.compat.fairseq_release import other_fairseq
from fairseq_tpu.errors import Refusal, UsageError


@contextmanager
def _hashable_dataclasses() -> Iterator[None]:
    """Python 3.11 rejects unhashable field defaults, and both packages nest config instances."""
    stock: Callable[..., Any] = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return lambda cls: dataclass(cls, **options)
        cls = stock(cls, **options)
        if cls.__hash__ is None and cls.__module__.partition(".")[0] in ("fairseq", "hydra"):
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = dataclass
    try:
        yield
    finally:
        dataclasses.dataclass = stock


@contextmanager
def _without_torch_xla() -> Iterator[None]:
    """fairseq imports torch_xla if it can, which takes over logging and may load libtpu."""
    if "torch_xla" in sys.modules:
        yield
        return
    sys.modules["torch_xla"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch_xla"]


def _mend_plugin_scan() -> None:
    """hydra 1.0 loads its plugins with `find_module`, which Python 3.12 removed."""
    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(**options: Any) -> Iterator[tuple[Any, str, bool]]:
        for found in pkgutil.walk_packages(**options):
            yield finder, found.name, found.ispkg

    plugins: Any = importlib.import_module("hydra.core.plugins")
    plugins.pkgutil = SimpleNamespace(walk_packages=walk_packages)


def _mend_error_report() -> None:
    """hydra 1.0 calls `print_exception` by keywords that Python 3.10 removed."""

    def print_exception(etype: None, value: BaseException, tb: Any) -> None:
        if isinstance(value, UsageError):
            raise Refusal(value)
        traceback.print_exception(type(value), value, tb)

    utils: Any = importlib.import_module("hydra._internal.utils")
    utils.print_exception = print_exception


def _is_about_more_than_plots(record: logging.LogRecord) -> bool:
    return "install tensorboardX" not in record.getMessage()


class _MendingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        if self.name == "hydra":
            if sys.version_info >= (3, 13):  # Its parser imports TextIO from there.
                sys.modules.setdefault("typing.io", sys.modules["typing"])
            with _hashable_dataclasses():
                super().exec_module(module)
            _mend_error_report()
            if sys.version_info >= (3, 12):
                _mend_plugin_scan()
            return
        from fairseq_tpu import patches

        # It asks every command for tensorboardX, which only its own plots need.
        logging.getLogger("fairseq.tasks.text_to_speech").addFilter(_is_about_more_than_plots)
        with _hashable_dataclasses(), _without_torch_xla():
            super().exec_module(module)
        if other_fairseq() is None:
            patches.apply([*patches.MENDS, *patches.ENTRIES])
            return
        # Another fairseq stays as it is, but --tpu has to say why it cannot run.
        for patch in patches.ENTRIES:
            with suppress(ImportError, AttributeError):
                patches.apply([patch])


def mend_on_import(spec: ModuleSpec) -> ModuleSpec:
    if isinstance(spec.loader, SourceFileLoader):
        spec.loader = _MendingLoader(spec.loader.name, spec.loader.path)
    return spec
