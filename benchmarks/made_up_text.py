"""Binarised text of random tokens, with sentence lengths like WMT's."""

import struct

import numpy as np

WORDS = 32_000
_AT_ONCE = 200_000


def wmt_like(pairs, longest=200):
    """Lognormal sources with a median of 25 tokens, and targets within about 20% of them."""
    random = np.random.default_rng(0)
    source = random.lognormal(3.2, 0.6, pairs)
    target = source * random.lognormal(0.04, 0.2, pairs)
    return np.stack([source, target], axis=1).round().clip(2, longest).astype(np.int32)


def write_dictionary(path):
    path.write_text("".join(f"w{number} 1\n" for number in range(WORDS - 4)))


def write_text(prefix, lengths):
    """fairseq's own builder takes minutes for ten million sentences."""
    random = np.random.default_rng(0)
    with open(f"{prefix}.bin", "wb") as file:
        for start in range(0, len(lengths), _AT_ONCE):
            ends = lengths[start : start + _AT_ONCE].cumsum()
            tokens = random.integers(4, WORDS, ends[-1], np.uint16)
            tokens[ends - 1] = 2
            tokens.tofile(file)
    with open(f"{prefix}.idx", "wb") as file:
        file.write(b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, 8, len(lengths)))
        lengths.astype(np.int32).tofile(file)
        (2 * (lengths.cumsum(dtype=np.int64) - lengths)).tofile(file)


def write_pairs(folder, lengths):
    folder.mkdir(exist_ok=True)
    for language, side_lengths in zip(("en", "de"), lengths.T, strict=True):
        write_dictionary(folder / f"dict.{language}.txt")
        write_text(folder / f"train.en-de.{language}", side_lengths)
        write_text(folder / f"valid.en-de.{language}", side_lengths[:100])
    return folder


def write_monolingual(folder, lengths):
    """For `masked_lm`, and as the one language `en` of `multilingual_denoising`."""
    (folder / "en").mkdir(parents=True)
    write_dictionary(folder / "dict.txt")
    for subfolder in (folder, folder / "en"):
        write_text(subfolder / "train", lengths)
        write_text(subfolder / "valid", lengths[:100])
    return folder
