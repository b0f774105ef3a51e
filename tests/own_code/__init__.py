"""A researcher's user dir, written for a GPU. It knows nothing of the plugin."""

from . import criteria, extensions, models, optimizers, programs, tasks  # noqa: F401
