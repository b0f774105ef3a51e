"""Train fairseq models on TPUs: `fairseq-train --user-dir fairseq_tpu --tpu`.

The start-up hook imports this package into every Python process, so it stays light.
"""

import sys

_active = False


def activate() -> None:
    """Switch the plugin on. `--user-dir fairseq_tpu` calls this, as can a user dir of your own."""
    global _active
    if _active:
        return
    from fairseq_tpu import patches, tasks

    patches.apply(patches.MENDS)
    tasks.register()
    patches.apply(patches.PLUGIN)
    _active = True


def is_active() -> bool:
    return _active


# Only a copy that was never installed is first imported after fairseq, and then by --user-dir.
if "fairseq.tasks" in sys.modules:
    activate()
