"""The time and peak memory of `fairseq-tpu prepare monolingual` on made-up documents.

Memory is the sum over all its processes, read from Linux's /proc twenty times a second.
"""

import argparse
import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from runs import command

WORDS = 2_000_000


def write_documents(path, size, document_size, spaces):
    """Words by Zipf's law, in Latin letters with spaces or in Chinese characters without."""
    rng = np.random.default_rng(0)
    first, letters, longest = (ord("a"), 26, 12) if spaces else (0x4E00, 5000, 4)
    spelt = "".join(map(chr, first + rng.integers(letters, size=WORDS * longest, dtype=np.int32)))
    lengths = rng.integers(longest // 4, longest, WORDS)
    words = [spelt[n * longest : n * longest + length] for n, length in enumerate(lengths)]
    with path.open("wb") as file:
        while file.tell() < size:
            ranks = (WORDS ** rng.random(document_size // 4)).astype(int) - 1
            text = (" " * spaces).join([words[rank] for rank in ranks.tolist()]).encode()
            file.write(text[:document_size].decode(errors="ignore").encode() + b"\n")


def resident_bytes(pid):
    with contextlib.suppress(OSError):
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        return pages * 4096 + sum(map(resident_bytes, children))
    return 0


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--megabytes", type=int, default=1000)
parser.add_argument("--document-bytes", type=int, default=100_000)
parser.add_argument("--no-spaces", action="store_true")
args, flags = parser.parse_known_args()
with tempfile.TemporaryDirectory() as folder:
    train, valid = Path(folder, "train"), Path(folder, "valid")
    write_documents(train, args.megabytes * 10**6, args.document_bytes, not args.no_spaces)
    with train.open("rb") as file:
        valid.write_bytes(file.readline())
    job = ["--train", train, "--valid", valid, "--out", Path(folder, "data"), *flags]
    began, peak = time.monotonic(), 0
    process = subprocess.Popen([command("fairseq-tpu"), "prepare", "monolingual", *job])
    while process.poll() is None:
        peak = max(peak, resident_bytes(process.pid))
        time.sleep(0.05)
    print(f"status {process.returncode}, {time.monotonic() - began:.0f} s, {peak / 1e9:.2f} GB")
