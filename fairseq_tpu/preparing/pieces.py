"""Learn a SentencePiece model from a sample of the text.

The trainer is a process of its own, `python -m fairseq_tpu.preparing.pieces SIZE`, from sentences
on its input to the model on its output. Within ours, it would put off a signal until it was done,
and take us with it when memory runs out.
"""

import random
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator

import sentencepiece

from fairseq_tpu.errors import UsageError

_SAMPLE_BYTES = 128_000_000
_BYTES_FOR_AN_OBJECT = 48
_CHARACTERS_OF_DISTINCT_WORDS = 4_000_000
"""The trainer's memory grows with these. In text without spaces, each sentence is a new word."""
_LONGEST_SENTENCE = 4192
"""In bytes. SentencePiece learns nothing from a longer one, and does not say so."""
_PASSAGE = re.compile(r".{1,500}(?: |$)|.{500}")


def _sentences(lines: Iterable[str]) -> Iterator[str]:
    """No piece spans a space, so cutting a document at spaces changes no count.

    A higher limit would not do: the trainer aborts on a long run of text without spaces.
    """
    for line in filter(None, lines):
        # It also skips a sentence with this character, its own mark for an unknown one.
        line = line.replace("\N{LOWER FIVE EIGHTHS BLOCK}", " ").replace("\n", " ")
        yield from _PASSAGE.findall(line) if len(line.encode()) > _LONGEST_SENTENCE else [line]


def sample(lines: Iterable[str]) -> list[bytes]:
    """All sentences if they fit the two limits, and otherwise a random part of them."""
    rng, rate, size = random.Random(1), 1.0, 0
    chosen: list[bytes] = []
    for sentence in _sentences(lines):
        if rng.random() < rate:
            chosen.append(sentence.encode())
            size += len(chosen[-1]) + _BYTES_FOR_AN_OBJECT
        if size > _SAMPLE_BYTES:
            chosen, rate = [kept for kept in chosen if rng.random() < 0.5], rate / 2
            size = sum(map(len, chosen)) + len(chosen) * _BYTES_FOR_AN_OBJECT
    rng.shuffle(chosen)
    words: set[str] = set()
    characters = 0
    for count, encoded in enumerate(chosen):
        new = set(encoded.decode().split()) - words
        words |= new
        if (characters := characters + sum(map(len, new))) > _CHARACTERS_OF_DISTINCT_WORDS:
            return chosen[:count]
    return chosen


def learn_pieces(lines: Iterable[str], size: int) -> bytes:
    print(f"learning up to {size} pieces", file=sys.stderr)
    trainer = subprocess.run(
        [sys.executable, "-m", __name__, str(size)],
        input=b"\n".join(sample(lines)),
        capture_output=True,
    )
    if not trainer.returncode:
        return trainer.stdout
    said = trainer.stderr.decode(errors="replace").strip()
    if needed := re.search(r"required_chars\. \d+ vs (\d+)", said):
        raise UsageError(
            f"--vocab-size {size} cannot hold the text's characters; use {needed[1]} or more"
        )
    reason = said.rpartition("\n")[2].strip() or "it was killed, perhaps for lack of memory"
    raise UsageError(f"SentencePiece cannot learn from the text of --train: {reason}")


if __name__ == "__main__":
    sentencepiece.set_random_generator_seed(1)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line.removesuffix(b"\n") for line in sys.stdin.buffer),
        model_writer=sys.stdout.buffer,
        model_type="bpe",
        vocab_size=int(sys.argv[1]),
        hard_vocab_limit=False,
        character_coverage=0.99995,
        # fairseq's order, so that a piece has one number in both.
        bos_id=0,
        pad_id=1,
        eos_id=2,
        unk_id=3,
        minloglevel=2,
    )
