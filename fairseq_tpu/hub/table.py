"""Which of a fairseq model's weights and options are which of a transformers model's."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fairseq_tpu.config.options import flag_name
from fairseq_tpu.errors import UsageError

_NO_WEIGHT = re.compile(r"\.(version|_float_tensor|(in_proj|out_proj|fc1|fc2)_(weight|bias))$")
"""fairseq's markers, and the copies that an encoder layer makes for itself as it loads."""

ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "gelu_accurate": "gelu_new", "tanh": "tanh"}


def is_weight(name: str) -> bool:
    return not _NO_WEIGHT.search(name)


def within(ours: str, theirs: str, names: Mapping[str, str]) -> dict[str, str]:
    return {ours + our_name: theirs + other for our_name, other in names.items()}


def alike(*names: str) -> dict[str, str]:
    return {name: name for name in names}


def listed(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:8]) + f" and {len(names) - 8} more" * (len(names) > 8)


def as_flags(options: Mapping[str, Any]) -> list[str]:
    words = []
    for option, value in options.items():
        if value is not False and value is not None:
            words += [flag_name(option)] if value is True else [flag_name(option), str(value)]
    return words


def _under(name: str, modules: Iterable[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


@dataclass(frozen=True)
class Table:
    """Ours is fairseq's, and theirs is transformers'. Keys are ours."""

    weights: Mapping[str, str]
    """Modules or weights. A `*` is a layer's number."""
    options: Mapping[str, str | tuple[str, Mapping[Any, Any]]]
    """Their key, with its values for ours if those differ."""
    our_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Options that their class lacks, with the one value that it computes."""
    their_defaults: Mapping[str, Any] = field(default_factory=dict)
    only_ours: tuple[str, ...] = ()
    """Modules that the shared outputs do not depend on. They are kept aside."""
    only_theirs: tuple[str, ...] = ()

    def their_name(self, ours: str) -> str | None:
        for pattern in sorted(self.weights, key=len, reverse=True):
            if found := re.match(re.escape(pattern).replace(r"\*", r"(\d+)") + r"(?=\.|$)", ours):
                theirs = self.weights[pattern].replace("*", "".join(found.groups()))
                return theirs + ours[found.end() :]
        return None

    def is_only_ours(self, name: str) -> bool:
        return _under(name, self.only_ours)

    def is_only_theirs(self, name: str) -> bool:
        return _under(name, self.only_theirs)

    def our_options(self, config: Any) -> dict[str, Any]:
        def refuse(key: str, allowed: Iterable[Any]) -> UsageError:
            return UsageError(
                f"config.json has {key} = {getattr(config, key)!r}, which has no counterpart in "
                f"fairseq; it has only {' or '.join(map(repr, allowed))}"
            )

        for key, value in self.their_defaults.items():
            if getattr(config, key, value) != value:
                raise refuse(key, [value])
        options = {}
        for option, entry in self.options.items():
            key, values = (entry, None) if isinstance(entry, str) else entry
            options[option] = getattr(config, key)
            if values is not None:
                back = {theirs: ours for ours, theirs in values.items()}
                if options[option] not in back:
                    raise refuse(key, back)
                options[option] = back[options[option]]
        return options

    def their_config(self, args: Any, architecture: str) -> dict[str, Any]:
        def refuse(option: str, value: Any) -> UsageError:
            given = " ".join(as_flags({option: value})) or f"a model without {flag_name(option)}"
            return UsageError(f"{given} has no counterpart in transformers' {architecture}")

        for option, default in self.our_defaults.items():
            value = getattr(args, option, None)
            if isinstance(default, bool):
                differs = bool(value) != default
            else:
                differs = value is not None and str(value) != str(default)
            if differs:
                raise refuse(option, value)
        config = dict(self.their_defaults)
        for option, entry in self.options.items():
            key, values = (entry, None) if isinstance(entry, str) else entry
            value = getattr(args, option)
            if values is not None:
                value = bool(value) if True in values else str(value)
                if value not in values:
                    raise refuse(option, value)
            config[key] = value if values is None else values[value]
        return config
