"""Whether the installed fairseq is the release. Its git main also calls itself 0.12.2.

`python -m fairseq_tpu.compat.fairseq_release` prints the list of checksums for the installed one.
"""

import functools
import zlib
from importlib.util import find_spec
from pathlib import Path

RELEASE = "0.12.2"
CHECKSUMS = Path(__file__).with_name("fairseq_checksums.txt")


def _checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"


def _package() -> Path | None:
    spec = find_spec("fairseq")
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def other_fairseq() -> str | None:
    """One line on what is wrong. A file that has only been added is the user's own code."""
    fix = f"`pip install --force-reinstall --no-deps fairseq=={RELEASE}`"
    if (package := _package()) is None:
        return f"fairseq is not installed; run {fix}"
    listed = (line.split() for line in CHECKSUMS.read_text().splitlines())
    changed = [
        name
        for checksum, name in listed
        if not (path := package.parent / name).is_file() or _checksum(path) != checksum
    ]
    if not changed:
        return None
    others = f" and {len(changed) - 1} more files" * (len(changed) > 1)
    return (
        f"the fairseq in {package.parent} is not the release {RELEASE}, which fairseq_tpu needs: "
        f"it differs in {changed[0]}{others}. Run {fix}, and keep your changes in a --user-dir."
    )


def checksums_of(folder: Path) -> str:
    """Without the examples, and the version file that the build writes."""
    paths = sorted(path for x in ("fairseq", "fairseq_cli") for path in (folder / x).rglob("*.py"))
    names = (path.relative_to(folder).as_posix() for path in paths)
    kept = (x for x in names if not x.startswith(("fairseq/examples/", "fairseq/version.py")))
    return "".join(f"{_checksum(folder / name)} {name}\n" for name in kept)


if __name__ == "__main__":
    print(checksums_of((_package() or Path()).parent), end="")
