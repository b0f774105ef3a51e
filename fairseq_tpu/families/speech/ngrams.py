"""N-gram models of words: estimate one from text, and read the vocabulary of any."""

import itertools
import math
import mmap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.alphabet import in_alphabet, in_one_case, read_letters
from fairseq_tpu.families.speech.spelling import spell
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.files.text_files import all_lines, find, read_lines

ARPA = "lm.arpa"
_START, _END, _UNKNOWN = _SPECIAL = ("<s>", "</s>", "<unk>")
_KENLM_BINARY = b"mmap lm "
_PLAIN_DISCOUNTS = (0.5, 1.0, 1.5)
_Gram = tuple[str, ...]


def vocabulary_of(path: Path) -> list[str]:
    """Of an ARPA file, or of KenLM's binary form, which ends with its words."""
    if not path.is_file():
        raise UsageError(f"--lm {path} is no file; `fairseq-tpu prepare ngrams` writes an {ARPA}")
    with path.open("rb") as file:
        if file.read(len(_KENLM_BINARY)) == _KENLM_BINARY:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                start = content.rfind(b"<unk>\0")
                words = content[start:].decode(errors="replace").split("\0") if start > 0 else []
        else:
            lines = itertools.dropwhile(lambda x: x.strip() != "\\1-grams:", all_lines(path))
            rows = (line.split() for line in itertools.islice(lines, 1, None))
            words = [row[1] for row in itertools.takewhile(lambda row: len(row) > 1, rows)]
    if not (words := [word for word in words if word and word not in _SPECIAL]):
        raise UsageError(
            f"--lm {path} is no n-gram model with its words, in ARPA's or KenLM's format; "
            "`fairseq-tpu prepare ngrams` makes one from text"
        )
    return words


def _counts(sentences: Iterable[str], order: int) -> list[Counter[_Gram]]:
    """By length. Below the highest order, a count is that of the distinct words before."""
    counts: list[Counter[_Gram]] = [Counter() for _ in range(order)]
    for sentence in sentences:
        words = (_START, *sentence.split(), _END)
        for stop in range(2, len(words) + 1):
            gram = words[max(0, stop - order) : stop]
            counts[len(gram) - 1][gram] += 1
    for length in range(order - 1, 0, -1):
        counts[length - 1].update(gram[1:] for gram in counts[length])
    return counts


def _discounts(counts: Counter[_Gram]) -> tuple[float, ...]:
    """For counts of 1, 2, and 3 or more, by Chen and Goodman, if the text is enough for that."""
    seen = Counter(counts.values())
    if not all(seen[count] for count in (1, 2, 3)):
        return _PLAIN_DISCOUNTS
    share = seen[1] / (seen[1] + 2 * seen[2])
    found = tuple(n - (n + 1) * share * seen[n + 1] / seen[n] for n in (1, 2, 3))
    return found if min(found) > 0 else _PLAIN_DISCOUNTS


def arpa_lines(sentences: Iterable[str], order: int) -> Iterator[str]:
    """An interpolated model with modified Kneser-Ney smoothing."""
    counts = _counts(sentences, order)
    uniform = 1 / (len(counts[0]) + 1)
    tables: list[dict[_Gram, float]] = [{(): uniform}]
    backoffs: dict[_Gram, float] = {}
    for grams in filter(None, counts):
        discounts = _discounts(grams)
        totals: Counter[_Gram] = Counter()
        spared: defaultdict[_Gram, float] = defaultdict(float)
        for gram, count in grams.items():
            totals[gram[:-1]] += count
            spared[gram[:-1]] += discounts[min(count, 3) - 1]
        backoffs |= {context: spared[context] / total for context, total in totals.items()}
        table = {}
        for gram, count in grams.items():
            discounted = (count - discounts[min(count, 3) - 1]) / totals[gram[:-1]]
            table[gram] = discounted + backoffs[gram[:-1]] * tables[-1][gram[1:]]
        tables.append(table)
    tables[1] = {(_UNKNOWN,): backoffs[()] * uniform, (_START,): 1e-99, **tables[1]}
    yield "\\data\\"
    yield from (f"ngram {n}={len(tables[n])}" for n in range(1, len(tables)))
    for length in range(1, len(tables)):
        yield f"\n\\{length}-grams:"
        for gram, probability in tables[length].items():
            line = f"{math.log10(probability):.6f}\t{' '.join(gram)}"
            is_highest = length == len(tables) - 1
            yield line if is_highest else f"{line}\t{math.log10(backoffs.get(gram, 1)):.6f}"
    yield "\n\\end\\"


def _sentences(path: Path, parentheses: str | None) -> Iterator[str]:
    for number, line in enumerate(read_lines(find(path), lone_returns=True), 1):
        try:
            yield spell(line, parentheses)
        except UsageError as error:
            raise UsageError(f"{path}, line {number}: {error}") from None


def prepare_ngrams(
    paths: list[Path], out: Path, order: int, vocab_from: Path | None, parentheses: str | None
) -> None:
    with new_folder(out, "ngrams") as (folder, _):
        letters = read_letters(vocab_from) if vocab_from else None
        sentences = [text for path in paths for text in _sentences(path, parentheses) if text]
        if not sentences:
            raise UsageError(f"{paths[0]} has no words; write one sentence on each line")
        sentences = in_alphabet(sentences, letters) if letters else in_one_case(sentences)
        with (folder / ARPA).open("w", encoding="utf-8") as file:
            file.writelines(f"{line}\n" for line in arpa_lines(sentences, order))
    words = Counter(word for sentence in sentences for word in sentence.split())
    print(f"{len(sentences)} sentences, {words.total()} words, {len(words)} of them distinct")
    if letters and (strange := [word for word in words if not letters.issuperset(word)]):
        print(f"the model cannot spell {len(strange)} of those, such as {strange[0]}")
    print(f"wrote {out / ARPA}")
