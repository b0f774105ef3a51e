"""The errors that are the user's to mend. Commands print them without a traceback."""


class UsageError(Exception):
    """A flag or a file is wrong. The message names it and gives the fix."""


class UnsupportedError(UsageError):
    """The job cannot run on static shapes with the loss that it has on a GPU."""


class Refusal(SystemExit):
    """Ends one of fairseq's commands with a message and status 1."""

    def __init__(self, reason: object) -> None:
        super().__init__(f"error: {reason}")
        self.reason = str(reason)
