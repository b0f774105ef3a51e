"""Write a made-up click log in Criteo's format: `demo_clicks.py FILE`.

Clicks depend on two dense features, two categories, and the way two more go together.
"""

import sys
from pathlib import Path

import numpy as np


def write(path: Path, rows: int) -> None:
    rng = np.random.default_rng(1)
    counts = rng.geometric(0.2, (rows, 13)) - 2
    sizes = [20, 50, 8, 8, *np.geomspace(3, 3000, 22).astype(int)]
    categories = rng.zipf(1.2, (rows, 26)) % sizes
    tastes = rng.normal(size=(4, 50))[np.arange(4), categories[:, :4]]
    dense = np.log1p(counts.clip(min=0))
    logits = dense[:, 0] - dense[:, 1] + tastes[:, 0] + tastes[:, 1] + tastes[:, 2] * tastes[:, 3]
    clicks = rng.random(rows) < 1 / (1 + np.exp(-logits))
    hashes = (categories + 1) * 2654435761 % 2**32
    with path.open("w") as file:
        for click, numbers, hashed in zip(clicks, counts.tolist(), hashes.tolist(), strict=True):
            fields = ["" if n == 0 else n for n in numbers] + [f"{value:08x}" for value in hashed]
            print(int(click), *fields, sep="\t", file=file)


if __name__ == "__main__":
    write(Path(sys.argv[1]), 100_000)
