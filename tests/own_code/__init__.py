"""A researcher's user dir, written for a GPU. It knows nothing of the plugin."""

from . import criteria, models, optimizers, tasks  # noqa: F401
