"""Write made-up speech with transcripts: `demo_audio.py FOLDER`. A letter is a two-tone beep."""

import sys
from pathlib import Path

import numpy as np
import soundfile

RATE = 16000
HOP = RATE // 50
WORDS = ["CAT", "DOG", "GOAT", "TOAD", "COD", "ANT", "GNAT", "AND"]
LETTERS = sorted(set("".join(WORDS)))


def say(text: str, rng: np.random.Generator) -> np.ndarray:
    sounds = []
    for letter in f" {text} ":
        time = np.arange(rng.integers(1100, 1700)) / RATE
        if letter == " ":
            sounds.append(np.zeros(len(time)))
            continue
        low = 250 * 1.3 ** LETTERS.index(letter) * rng.uniform(0.97, 1.03)
        sounds.append(
            (np.sin(2 * np.pi * low * time) + np.sin(5 * np.pi * low * time))
            * np.hanning(len(time))
        )
    sound = 0.2 * np.concatenate(sounds)
    return sound + rng.normal(0, 0.005, len(sound))


def write(folder: Path, clips: int, most_words: int = 3) -> None:
    rng = np.random.default_rng(1)
    (folder / "audio").mkdir(parents=True)
    with (folder / "transcripts.tsv").open("w") as transcripts:
        for number in range(clips):
            text = " ".join(rng.choice(WORDS, rng.integers(1, most_words + 1)))
            soundfile.write(folder / "audio" / f"{number:04}.flac", say(text, rng), RATE)
            print(f"{number:04}.flac\t{text}", file=transcripts)


def units_of(sound: np.ndarray) -> np.ndarray:
    """For each 20 ms, the band of its lowest loud tone, or 0 for silence. It stands for k-means."""
    spectra = np.abs(np.fft.rfft(sound[: len(sound) // HOP * HOP].reshape(-1, HOP)))
    loudest = spectra.max(axis=1, keepdims=True)
    pitches = (spectra >= 0.6 * loudest).argmax(axis=1) * RATE / HOP
    bands = np.log(pitches.clip(250) / 250) / np.log(1.3)
    return (1 + bands.round().astype(int).clip(max=len(LETTERS) - 1)) * (loudest[:, 0] > 1)


def write_units(data: Path) -> None:
    """HuBERT's labels for the manifests that were prepared from this speech, for the tests."""
    (data / "dict.km.txt").write_text("".join(f"{n} 1\n" for n in range(len(LETTERS) + 1)))
    for split in ("train", "valid"):
        root, *clips = (data / f"{split}.tsv").read_text().splitlines()
        with (data / f"{split}.km").open("w") as labels:
            for clip in clips:
                print(*units_of(soundfile.read(Path(root, clip.split("\t")[0]))[0]), file=labels)


if __name__ == "__main__":
    write(Path(sys.argv[1]), 600)
