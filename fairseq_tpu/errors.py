"""The errors that are the user's to mend. Commands print them without a traceback."""


class UsageError(Exception):
    """A flag or a file is wrong. The message names it and gives the fix."""


class UnsupportedError(UsageError):
    """The job cannot run on static shapes with the loss that it has on a GPU."""
