"""The start-up hook: it does nothing until fairseq or hydra is imported.

fairseq 0.12.2 cannot be imported on Python 3.11, so no `--user-dir` could mend it. A `.pth` file
calls `install` in every process, which is why this module imports nothing at the top.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class _Finder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if sys.meta_path[0] is not self and self in sys.meta_path:
            # pytest puts a finder first that would load hydra itself. We decline all other names.
            sys.meta_path.remove(self)
            sys.meta_path.insert(0, self)
        if name not in ("fairseq", "hydra"):
            return None
        for finder in sys.meta_path:
            if isinstance(finder, _Finder) or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)
            if spec is not None and hasattr(spec.loader, "path"):
                from fairseq_tpu.compat.importing import mend_on_import

                return mend_on_import(spec)
        return None


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
