"""The trainers: starting, logging, validating, stopping and resuming a run."""
