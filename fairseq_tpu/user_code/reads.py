"""The names that a trace has looked up. It can have read no Python value by another."""

import builtins
import contextlib
import dis
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any

from fairseq_tpu.patches import replaced
from fairseq_tpu.user_code.foreign import Origin, origin_of

_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME")
_EVERY_ATTRIBUTE = {"__dict__", "__getattribute__", "__reduce_ex__", "f_back", "f_locals"}


@dataclass
class Names:
    mentioned: set[str] = field(default_factory=set)
    """The attributes that any code may have read."""
    used: set[str] = field(default_factory=set)
    """Those that followed code has read."""
    globals: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    """Each table and name by which followed code has found a global."""
    unwatchable: str | None = None


@functools.cache
def _instructions(code: CodeType) -> list[tuple[int | None, dis.Instruction]]:
    """Each with its line."""
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    found = (x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG")
    return [(lines.get(instruction.offset), instruction) for instruction in found]


def _texts(constants: tuple[Any, ...]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str | tuple):
            yield from [constant] if isinstance(constant, str) else _texts(constant)


def _is_followed(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_trace is not None


def _imported(name: str, table: dict[str, Any]) -> list[str]:
    """The modules that an import may mean, be it relative or not."""
    package = (table.get("__package__") or "").split(".")
    relative = [".".join([*package[:n], name]).rstrip(".") for n in range(1, len(package) + 1)]
    return [x for x in (name, name.partition(".")[0], *relative) if x in sys.modules]


def _note_lines(names: Names, code: CodeType, table: dict[str, Any], lines: set[Any]) -> None:
    found: Any = None  # After `math`, the name `log` means `math.log` and no other object's.
    for instruction in (x for line, x in _instructions(code) if line in lines):
        name, loaded, found = instruction.argval, found, None
        if instruction.opname in _GLOBAL:
            names.globals.append((table, name))
            found = (table if name in table else vars(builtins)), name
        elif instruction.opname == "IMPORT_NAME":
            names.globals += [(sys.modules, module) for module in _imported(name, table)]
        elif instruction.opname in _ATTRIBUTE:
            module = loaded and not instruction.is_jump_target and loaded[0].get(loaded[1])
            if isinstance(module, ModuleType) and name in vars(module):
                found = vars(module), name
            else:
                names.used.add(name)
        names.globals += [found] if found else []


class Reads:
    """Of our own code and of torch's, it is enough to know which attributes they mention.

    All other code is followed line by line, since what it reaches has to be watched, or else
    traced at every update.
    """

    def __init__(self) -> None:
        self.codes: set[CodeType] = set()
        self.followed: dict[CodeType, tuple[dict[str, Any], set[int | None]]] = {}
        """With its globals, and its lines that have run."""
        self._names, self._thread = Names(), threading.get_ident()
        self._importing = False
        """A module's body runs once, so what it reads cannot change."""

    def _at_call(self, frame: FrameType, event: str, unused: Any) -> Any:
        if self._importing:
            return None
        self.codes.add(code := frame.f_code)
        origin = origin_of(code.co_filename)
        if origin is Origin.STANDARD and code.co_name == "_find_and_load":
            self._importing = True
            return self._in_import
        is_called_by_followed = origin is Origin.STANDARD and _is_followed(frame.f_back)
        if not (origin in (Origin.FAIRSEQ, Origin.FOREIGN) or is_called_by_followed):
            return None
        lines = self.followed.setdefault(code, (frame.f_globals, {None}))[1]

        def at_line(frame: FrameType, event: str, unused: Any) -> Any:
            lines.add(frame.f_lineno)
            return at_line

        return at_line(frame, event, unused)

    def _in_import(self, frame: FrameType, event: str, unused: Any) -> Any:
        self._importing = event != "return"
        return self._in_import

    def _by_name(self, look_up: Callable[..., Any]) -> Callable[..., Any]:
        def noted(owner: Any, name: str, *default: Any) -> Any:
            if threading.get_ident() == self._thread and not self._importing:
                followed = _is_followed(sys._getframe(1))
                (self._names.used if followed else self._names.mentioned).add(name)
            return look_up(owner, name, *default)

        return noted

    def _opening(self, stock_open: Callable[..., Any]) -> Callable[..., Any]:
        def noted(file: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread and not self._importing:
                self._names.unwatchable = f"the file {file}"
            return stock_open(file, *args, **kwargs)

        return noted

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        before = sys.gettrace()
        with (
            replaced(builtins, "getattr", self._by_name(getattr)),
            replaced(builtins, "hasattr", self._by_name(hasattr)),
            replaced(builtins, "open", self._opening(open)),
        ):
            sys.settrace(self._at_call)
            try:
                yield
            finally:
                if sys.gettrace() != self._at_call:
                    self._names.unwatchable = "code under a debugger"
                sys.settrace(before)

    def names(self) -> Names:
        names = self._names
        for code, (table, lines) in self.followed.items():
            _note_lines(names, code, table, lines)
        for code in self.codes:
            names.mentioned.update(_texts(code.co_consts))
            names.mentioned.update(() if code in self.followed else code.co_names)
        names.mentioned |= names.used
        if whole := names.used & _EVERY_ATTRIBUTE:
            names.unwatchable = names.unwatchable or f"what is read through {min(whole)}"
        return names
