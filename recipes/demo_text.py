"""Write a made-up corpus in English, Spanish and French: `demo_text.py FOLDER`.

A small grammar with agreement and word order, so that a tiny model has something to learn.
Each split also comes as a table, which says whether a mammal acts in the sentence's first clause.
"""

import csv
import random
import sys
from pathlib import Path

LANGUAGES = ("en", "es", "fr")
# Each noun with whether it is feminine, in Spanish and French alike.
NOUNS = [
    (("cat", "gato", "chat"), False),
    (("dog", "perro", "chien"), False),
    (("horse", "caballo", "cheval"), False),
    (("wolf", "lobo", "loup"), False),
    (("rabbit", "conejo", "lapin"), False),
    (("duck", "pato", "canard"), False),
    (("cow", "vaca", "vache"), True),
    (("goat", "cabra", "chèvre"), True),
    (("turtle", "tortuga", "tortue"), True),
    (("frog", "rana", "grenouille"), True),
    (("fly", "mosca", "mouche"), True),
    (("whale", "ballena", "baleine"), True),
]
MAMMALS = {"cat", "dog", "horse", "wolf", "rabbit", "cow", "goat", "whale"}
# Masculine, then feminine.
ARTICLES = [(("the", "el", "le"), ("the", "la", "la")), (("a", "un", "un"), ("a", "una", "une"))]
ADJECTIVES = [
    (("red", "rojo", "rouge"), ("red", "roja", "rouge")),
    (("black", "negro", "noir"), ("black", "negra", "noire")),
    (("white", "blanco", "blanc"), ("white", "blanca", "blanche")),
    (("slow", "lento", "lent"), ("slow", "lenta", "lente")),
    (("tired", "cansado", "fatigué"), ("tired", "cansada", "fatiguée")),
    (("sad", "triste", "triste"), ("sad", "triste", "triste")),
]
VERBS = [
    ("sees", "ve", "voit"),
    ("follows", "sigue", "suit"),
    ("finds", "encuentra", "trouve"),
    ("bites", "muerde", "mord"),
    ("draws", "dibuja", "dessine"),
    ("wakes", "despierta", "réveille"),
]
JOINTS = [("and", "y", "et"), ("but", "pero", "mais"), ("when", "cuando", "quand")]


def noun_phrase(rng: random.Random) -> tuple[str, ...]:
    noun, feminine = rng.choice(NOUNS)
    article = rng.choice(ARTICLES)[feminine]
    if rng.random() < 0.5:
        return tuple(f"{a} {n}" for a, n in zip(article, noun, strict=True))
    words = zip(LANGUAGES, article, noun, rng.choice(ADJECTIVES)[feminine], strict=True)
    return tuple(f"{a} {j} {n}" if spoken == "en" else f"{a} {n} {j}" for spoken, a, n, j in words)


def sentence(rng: random.Random, most_clauses: int) -> list[str]:
    parts: list[tuple[str, ...]] = []
    for _ in range(rng.randint(1, most_clauses)):
        clause = [noun_phrase(rng), rng.choice(VERBS), noun_phrase(rng)]
        parts += [rng.choice(JOINTS), *clause] if parts else clause
    return [" ".join(words) for words in zip(*parts, strict=True)]


def actor(english: str) -> str:
    nouns = {names[0] for names, _ in NOUNS}
    return "mammal" if next(x for x in english.split() if x in nouns) in MAMMALS else "other"


def write(folder: Path, sizes: dict[str, int], most_clauses: int = 2) -> None:
    rng = random.Random(1)
    folder.mkdir(parents=True, exist_ok=True)
    for split, size in sizes.items():
        sentences = [sentence(rng, most_clauses) for _ in range(size)]
        for language, lines in zip(LANGUAGES, zip(*sentences, strict=True), strict=True):
            (folder / f"{split}.{language}").write_text("\n".join(lines) + "\n", encoding="utf-8")
        with (folder / f"{split}.csv").open("w", newline="") as table:
            rows = [(english, actor(english)) for english, *_ in sentences]
            csv.writer(table).writerows([("text", "label"), *rows])


if __name__ == "__main__":
    write(Path(sys.argv[1]), {"train": 8000, "valid": 200, "test": 8})
