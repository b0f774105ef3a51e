"""The errors that are the user's to mend. Commands print them without a traceback."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn


class UsageError(Exception):
    """A flag or a file is wrong. The message names it and gives the fix."""


class UnsupportedError(UsageError):
    """The job cannot run on static shapes with the loss that it has on a GPU."""

    def __str__(self) -> str:
        if len(self.args) == 1:
            return str(self.args[0])
        return "\n  - ".join(
            [f"--tpu cannot run this job, for {len(self.args)} reasons:", *self.args]
        )


class FailedCheck(UnsupportedError):
    """An update has been made although a condition was not met. It must not be saved."""


def require_known_version(stored: dict[str, Any], newest: int, what: object) -> None:
    if stored["version"] > newest:
        raise UsageError(f"{what} was written by a newer fairseq_tpu; upgrade to read it")


def untouchable(reason: str) -> Any:
    """Stands for something that code may pass on, and is refused once it uses it."""

    def touch(*unused: Any, **also_unused: Any) -> NoReturn:
        raise UnsupportedError(reason)

    names = [f"{side}{x}" for x in ("add", "sub", "mul", "truediv") for side in ("", "r", "i")]
    names += ["getattr", "getitem", "setitem", "iter", "contains", "len", "bool", "float", "int"]
    names += ["neg", "lt", "gt", "eq", "hash", "format", "torch_function"]
    return type("Untouchable", (), {f"__{name}__": touch for name in names})()


class Reasons(list[str]):
    """Gathers what is unsupported, so that a user learns all of it at once."""

    @contextlib.contextmanager
    def about(self, flags: str = "") -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            self += [f"{flags}: {reason}" if flags else reason for reason in error.args]

    def raise_any(self) -> None:
        if self:
            raise UnsupportedError(*dict.fromkeys(self))


class Refusal(SystemExit):
    """Ends one of fairseq's commands with a message and status 1."""

    latest: "Refusal | None" = None
    """Python does not tell a function that runs at exit of a SystemExit."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"error: {reason}")
        Refusal.latest = self
        self.reason = str(reason)


@contextlib.contextmanager
def needing_hub() -> Iterator[None]:
    """Around the import of one of Hugging Face's libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise UsageError(
            f"this needs {error.name}; install the `hub` extra, as with `make install EXTRAS=hub`"
        ) from None


@contextlib.contextmanager
def without_traceback() -> Iterator[None]:
    """Within one of fairseq's commands."""
    try:
        yield
    except (UsageError, FileNotFoundError) as error:
        raise Refusal(error) from None
