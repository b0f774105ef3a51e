"""The chips of this machine, and the processes that a command starts on it."""
