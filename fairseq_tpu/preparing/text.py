"""From raw text or JSON Lines to the folders of translation, denoising and language models."""

import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files import json_lines
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.files.text_files import find, look_for, read_lines
from fairseq_tpu.hub.tokenizer_files import LANGUAGES, MODEL
from fairseq_tpu.preparing.corpus import Wanted, aligned, survey
from fairseq_tpu.preparing.encoder import Encoder, TextJob


def _warn_of_missing_tags(model: Path | None, languages: set[str]) -> None:
    if not (model and (model / MODEL).exists() and (model / LANGUAGES).exists()):
        return
    if missing := ",".join(sorted(languages - set(read_lines(model / LANGUAGES)))):
        print(
            f"warning: {model / MODEL} has no tag for {missing}. Name each language as "
            f"{model / LANGUAGES} does, or add a tag with `fairseq-tpu vocab --add-langs` and "
            "prepare again.",
            file=sys.stderr,
        )


def _prepare(
    job: TextJob,
    kind: str,
    files: Mapping[tuple[str, str], Wanted],
    dictionaries: Sequence[str],
    lists: Mapping[str, str] | None = None,
) -> None:
    """`files` maps a split and the name of its binary files to the text, a pair's sides in turn."""
    _warn_of_missing_tags(job.vocab_from, {x.language for x in files.values() if x.language})
    with (
        new_folder(job.out, kind) as (folder, _),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        texts = dict(zip(files, survey(list(files.values()), Path(scratch)), strict=True))
        sides = list(texts) if kind in ("translation", "pairs") else []
        for source, target in zip(sides[::2], sides[1::2], strict=True):
            texts[source], texts[target] = aligned(texts[source], texts[target])
        # Several pairs may share a text.
        training = {files[key]: text for key, text in texts.items() if key[0] == "train"}
        encoder = Encoder(job, list(training.values()), folder)
        for (split, name), text in texts.items():
            encoder.binarize(text, folder / name, split == "train")
        for name in dictionaries:
            encoder.save_dictionary(folder / name)
        for name, content in (lists or {}).items():
            (folder / name).write_text(content + "\n", encoding="utf-8")
    print(f"wrote {job.out}, with a dictionary of {len(encoder.dictionary)} entries")


def check_languages(languages: Sequence[str]) -> None:
    for language in languages:
        if not re.fullmatch(r"\w+", language) or languages.count(language) > 1:
            raise UsageError(
                f"the language {language!r} must be named once, with letters, digits and _ alone"
            )


def _file(stem: str) -> Path | None:
    found = (look_for(Path(stem + suffix)) for suffix in ("", *json_lines.SUFFIXES))
    return next(filter(None, found), None)


def _texts(
    stems: Sequence[str], languages: Sequence[str], keys: Sequence[str], parallel: bool
) -> list[Wanted]:
    """From the first stem that has a file for each language, or one file for all."""
    if len(keys) not in (0, 1, len(languages)):
        raise UsageError(f"give --text one key, or one for each of {', '.join(languages)}")
    key_of = dict(zip(languages, [*keys] * len(languages), strict=False))
    for stem in stems:
        paths = {language: _file(f"{stem}.{language}") for language in languages}
        if any(paths.values()):
            return [
                Wanted(path or find(Path(f"{stem}.{language}")), key_of.get(language), language)
                for language, path in paths.items()
            ]
        if path := _file(stem):
            if parallel and len(set(keys)) == 1:
                raise UsageError(f"{path} holds both sides; give --text SOURCE_KEY,TARGET_KEY")
            by_row = not parallel and len(keys) < 2
            return [Wanted(path, key_of.get(x), x, True, by_row) for x in languages]
    looked_for = [f"{stem}.{languages[0]}" for stem in stems]
    raise UsageError(f"there is no file {', nor '.join(looked_for)}, nor {stems[-1]}.jsonl")


def prepare_translation(job: TextJob, source: str, target: str, keys: Sequence[str]) -> None:
    check_languages(sides := [source, target])
    files = {
        (split, f"{split}.{source}-{target}.{text.language}"): text
        for split, prefix in job.splits.items()
        for text in _texts([str(prefix)], sides, keys, parallel=True)
    }
    _prepare(job, "translation", files, [f"dict.{source}.txt", f"dict.{target}.txt"])


def prepare_pairs(job: TextJob, pairs: Sequence[str], keys: Sequence[str]) -> None:
    files: dict[tuple[str, str], Wanted] = {}
    for pair in pairs:
        if pair.count("-") != 1 or pairs.count(pair) > 1:
            raise UsageError(f"--lang-pairs must name {pair!r} once, as SOURCE-TARGET")
        check_languages(sides := pair.split("-"))
        for split, prefix in job.splits.items():
            stems = [f"{prefix}.{pair}", f"{prefix}.{sides[1]}-{sides[0]}", str(prefix)]
            for text in _texts(stems, sides, keys, parallel=True):
                files[split, f"{split}.{pair}.{text.language}"] = text
    languages = sorted({side for pair in pairs for side in pair.split("-")})
    lists = {LANGUAGES: "\n".join(languages), "pairs.txt": ",".join(pairs)}
    _prepare(job, "pairs", files, [f"dict.{language}.txt" for language in languages], lists)


def prepare_multilingual(job: TextJob, languages: Sequence[str], keys: Sequence[str]) -> None:
    check_languages(languages)
    files = {
        (split, f"{text.language}/{split}"): text
        for split, prefix in job.splits.items()
        for text in _texts([str(prefix)], languages, keys, parallel=False)
    }
    _prepare(job, "multilingual", files, ["dict.txt"])


def prepare_monolingual(job: TextJob, key: str | None) -> None:
    files = {
        (split, split): Wanted(_file(str(path)) or find(path), key)
        for split, path in job.splits.items()
    }
    _prepare(job, "monolingual", files, ["dict.txt"])
