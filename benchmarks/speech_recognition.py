"""`fairseq-tpu transcribe` on real speech: long recordings, their memory, and an n-gram model.

FOLDER has clips in `audio`, and `transcripts.tsv` with a clip's name first and its text last.
The error rates are those of a published model. Memory is that of a tiny one, so that an hour
takes little time, and the weights hide no growth.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from runs import command
from scipy.signal import resample_poly

CLIPS = 40
RATE = 44100
TINY = """
import sys, transformers as t
t.AutoProcessor.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
sizes = dict(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
t.Wav2Vec2ForCTC(t.Wav2Vec2Config(conv_dim=(8,) * 7, **sizes)).save_pretrained(sys.argv[2])
"""


def run(*words):
    """Its output, its peak memory in bytes, and how many graphs it has compiled."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        flags = ["--compile-cache", cache] * ("--tpu" in words)
        job = [command("fairseq-tpu"), *map(str, words), *flags]
        process = subprocess.Popen(job, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        if status:
            sys.exit(f"{' '.join(job)} failed:\n{log.read()[-3000:]}")
        return log.read(), usage.ru_maxrss * 1024, len(list(Path(cache).rglob("*.graph")))


def score(*words):
    return re.search(r"^WER .*", run("transcribe", *words)[0], re.MULTILINE)[0]


def imported(name, folder):
    if not folder.exists():
        run("import", name, "--out", folder)
    return folder / "model.pt"


def spelt_out(data):
    """The clips whose text has only letters, since the model cannot write a digit or a sign."""
    rows = [line.split("\t") for line in (data / "transcripts.tsv").read_text().splitlines()]
    plain = (row for row in rows if re.fullmatch(r"[A-Za-z .,'?!-]+", row[-1]))
    return {data.resolve() / "audio" / row[0]: row[-1] for row in plain}


def first_clips(data):
    """Most of those under two seconds are single words."""
    clips = [x for x in spelt_out(data).items() if soundfile.info(x[0]).duration > 2]
    return dict(clips[:CLIPS])


def transcripts(clips, path):
    path.write_text("".join(f"{clip}\t{text}\n" for clip, text in clips.items()))
    return path


def join(clips, path, seconds=None):
    """Without gaps, in stereo at 44.1 kHz. They are repeated to fill `seconds`."""
    parts = [resample_poly(x, RATE, rate) for x, rate in map(soundfile.read, clips)]
    sound = np.concatenate(parts)[:, None] * [0.9, 0.6]
    length = seconds * RATE if seconds else len(sound)
    with soundfile.SoundFile(path, "w", RATE, 2) as file:
        for start in range(0, length, len(sound)):
            file.write(sound[: length - start])
    return length / RATE


def places(args):
    devices = ("--tpu", "--distributed-world-size", args.devices)
    return {"the host": ("--generate-on-host",), "the devices": devices}


def long_recording(args, work):
    model, clips = imported(args.model, work / "model"), first_clips(args.folder)
    seconds = join(clips, joined := work / "joined.wav")
    said = transcripts(clips | {joined: " ".join(clips.values())}, work / "said.tsv")
    found = score(model, *clips, "--references", said, "--generate-on-host")
    print(f"{CLIPS} clips on the host: {found}")
    for place, flags in places(args).items():
        found = score(model, joined, "--references", said, *flags)
        print(f"joined into {seconds:.0f} s, on {place}: {found}")


def memory(args, work):
    subprocess.run([sys.executable, "-c", TINY, args.model, work / "hub"], check=True)
    model = imported(work / "hub", work / "tiny")
    recordings = {minutes: work / f"{minutes}.wav" for minutes in (5, 60)}
    for minutes, path in recordings.items():
        join(first_clips(args.folder), path, 60 * minutes)
    for place, flags in places(args).items():
        short, long = (run("transcribe", model, path, *flags) for path in recordings.values())
        print(
            f"5 and 60 minutes on {place}: {short[1] / 1e6:.0f} and {long[1] / 1e6:.0f} MB "
            f"({long[1] / short[1]:.2f} times), {short[2]} and {long[2]} graphs"
        )


def ngrams(args, work):
    model, data = imported(args.model, work / "model"), work / "data"
    letters = ("--vocab-from", model.parent)
    run(
        *("prepare", "audio", args.folder / "audio", "--out", data, "--test-percent", 20),
        *("--transcripts", transcripts(spelt_out(args.folder), work / "all.tsv"), *letters),
    )
    run("prepare", "ngrams", data / "train.wrd", *letters, "--out", work / "lm")
    job = (model, data / "test.tsv", "--generate-on-host")
    print(f"held-out clips, greedily: {score(*job)}")
    print(f"with 3-grams of the training text: {score(*job, '--lm', work / 'lm/lm.arpa')}")


PARTS = {"long": long_recording, "memory": memory, "ngrams": ngrams}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as work:
        for part in args.parts:
            PARTS[part](args, Path(work))
