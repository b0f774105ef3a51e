"""Train fairseq models on TPUs: `fairseq-train --user-dir fairseq_tpu --tpu`.

The start-up hook imports this package into every Python process, so it stays light: the names that
a model family needs are imported when they are first asked for.
"""

import importlib
import sys

__version__ = "0.3.0.dev0"

_PUBLIC = {
    "family": ("Family", "Stage", "register_family"),
    "data.sources.source": ("Source",),
    "criterions.objective": ("Objective",),
    "modules.static_model": ("Allows", "StaticModel", "override"),
    "data.batching.steps": ("Batch",),
    "data.batching.shapes": ("Shape",),
    "data.batching.padding": ("pad_to",),
    "errors": ("UnsupportedError", "UsageError"),
}
_active = False


def __getattr__(name: str) -> object:
    for module, names in _PUBLIC.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def activate() -> None:
    """Switch the plugin on. `--user-dir fairseq_tpu` calls this, as can a user dir of your own."""
    global _active
    if _active:
        return
    from fairseq_tpu import errors, patches
    from fairseq_tpu.compat.fairseq_release import other_fairseq
    from fairseq_tpu.compat.libraries import hide_warnings_about_fairseq

    if problem := other_fairseq():
        raise errors.Refusal(problem)
    patches.apply([*patches.MENDS, *patches.ENTRIES, *patches.PLUGIN])
    hide_warnings_about_fairseq()
    _active = True


def is_active() -> bool:
    return _active


# Only a copy that was never installed is first imported after fairseq, and then by --user-dir.
if "fairseq.tasks" in sys.modules:
    activate()
