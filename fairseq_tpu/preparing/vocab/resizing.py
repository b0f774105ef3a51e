"""From a checkpoint and texts to a model folder with another vocabulary.

The new dictionary keeps the old one's order: pieces, new pieces, tags, new tags, `<mask>`.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairseq import tasks
from fairseq.data import Dictionary

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.prepared_folder import DESCRIPTION
from fairseq_tpu.files.text_files import find
from fairseq_tpu.hub import tokenizer_files as files
from fairseq_tpu.hub.framing import languages_of
from fairseq_tpu.hub.loading import THEIR_SPARES, Loaded, load_model, name_of
from fairseq_tpu.hub.writing import model_folder, new_checkpoint
from fairseq_tpu.preparing.corpus import Text, Wanted, survey
from fairseq_tpu.preparing.encoder import chunks, splitter
from fairseq_tpu.preparing.text import check_languages
from fairseq_tpu.preparing.vocab import choosing, dictionary_files, imported, rows
from fairseq_tpu.preparing.vocab.segmenters import PiecesModel, Segmenter, TokenizerJson
from fairseq_tpu.saving import storage
from fairseq_tpu.saving.contents import drop_fused_copies


@dataclass(frozen=True)
class VocabJob:
    checkpoint: str
    out: Path
    data: Path | None
    user_dir: str | None
    languages: Sequence[str]
    """Each is NEW, or NEW=OLD for a tag that starts as a copy of another."""
    extend_to: Sequence[Path]
    subwords: int
    trim_to: Sequence[Path]
    text_key: str | None


def _dictionary(loaded: Loaded) -> Dictionary:
    source, target = loaded.task.source_dictionary, loaded.task.target_dictionary
    if source is None or (target is not None and target != source):
        raise UsageError("this command needs a text model with one dictionary for both sides")
    return source


def _tokenizer_folder(loaded: Loaded, checkpoint: str) -> Path:
    for folder in loaded.folders:
        if (folder / files.NUMBERS).exists() and not files.pieces_in(folder):
            raise UsageError(f"{folder} has GPT-2's BPE, and this command needs SentencePiece's")
        if files.pieces_in(folder) or files.has_hub_tokenizer(folder):
            return folder
    raise UsageError(
        f"{checkpoint} needs its {files.PIECES}; give the folder that has it as --data, or put it "
        "beside the checkpoint"
    )


def _segmenters(folder: Path, dictionary: Dictionary, source: Path) -> list[Segmenter]:
    """The first is the one that `prepare` splits with."""
    found: list[Segmenter] = []
    if files.original_json(folder).exists():
        files.hub_tokenizer(folder, dictionary)  # It refuses one with other ids.
        found.append(TokenizerJson(files.original_json(folder)))
    if (folder / files.PIECES).exists():
        found.append(PiecesModel(folder / files.PIECES))
    pieces = [x for x in dictionary.symbols if not (files.language_of(x) or files.is_filler(x))]
    if sum(piece in found[0].scores for piece in pieces) < len(pieces) / 2:
        raise UsageError(f"the tokenizer in {source} did not make this model's dictionary")
    return found


def _tags(old: Dictionary, segmenters: Sequence[Segmenter], languages: Sequence[str]) -> list[str]:
    """A piece such as `[BT]` only looks like one."""
    pieces = {*segmenters[0].scores}
    if isinstance(segmenters[-1], PiecesModel):
        pieces |= {x for x in segmenters[-1].reserved if files.language_of(x) not in languages}
    return [x for x in old.symbols if files.language_of(x) and x not in pieces]


def _new_tags(requests: Sequence[str], tags: Sequence[str]) -> dict[str, list[str]]:
    """Each with the old tags whose mean it starts as."""
    if requests and not tags:
        raise UsageError("--add-langs needs a model with language tags, and this one has none")
    pairs = [request.partition("=")[::2] for request in requests]
    check_languages([language for language, _ in pairs])
    tag_of, new = {files.language_of(tag): tag for tag in tags}, {}
    for language, like in pairs:
        if language in tag_of:
            raise UsageError(f"--add-langs: the model has a tag for {language} already")
        if like and like not in tag_of:
            known = ",".join(filter(None, tag_of))
            raise UsageError(f"--add-langs: the model has no tag for {like}, only for {known}")
        style = "[{}]" if tags[0].startswith("[") else "__{}__"
        if files.language_of(style.format(language)) != language:
            raise UsageError(f"--add-langs: {language!r} makes no tag; begin it with a letter")
        new[style.format(language)] = [tag_of[like]] if like else list(tags)
    return new


def _extend(
    segmenters: Sequence[Segmenter], texts: Sequence[Text], subwords: int
) -> dict[str, Sequence[str]]:
    """Returns the pieces that the texts are to have, of which a dictionary may have some."""
    added = dict(choosing.missing_characters(segmenters[0], texts))
    for segmenter in segmenters if added else ():
        segmenter.add(added)
    learned = choosing.frequent_subwords(segmenters[0], texts, subwords) if subwords else {}
    for segmenter in segmenters if learned else ():
        segmenter.add(learned)
    # A dictionary that was counted on another text lacks some of the tokenizer's own pieces.
    used = choosing.used_pieces(segmenters[0], texts)
    known = sorted(used & {*segmenters[0].scores, *segmenters[0].reserved})
    return dict.fromkeys(known, ()) | added | dict(learned)


def _measure(folder: Path, dictionary: Dictionary, texts: Sequence[Text]) -> list[tuple[int, int]]:
    """Each text's tokens as `prepare` makes them, and how many of those are `<unk>`."""
    split, found = splitter(folder, dictionary), []
    for text in texts:
        tokens = unknown = 0
        for ids in (ids for chunk in chunks(text.lines()) for ids in split(chunk)):
            tokens, unknown = tokens + len(ids) + 1, unknown + (ids == dictionary.unk()).sum()
        found.append((tokens, unknown))
    return found


def _languages(tags: Iterable[str]) -> list[str]:
    return list(filter(None, map(files.language_of, tags)))


def _new_task(loaded: Loaded, new_tags: Sequence[str], folder: Path) -> Any:
    """It builds the whole new dictionary, with the symbols that only a task appends."""
    if (labels := loaded.folders[0] / "label" / "dict.txt").exists():
        (folder / "label").mkdir()
        shutil.copyfile(labels, folder / "label" / "dict.txt")
    languages = languages_of(loaded.task)
    dictionary_files.point_to(folder, loaded.cfg, languages and languages + _languages(new_tags))
    task = tasks.setup_task(loaded.cfg.task)
    if not all(tag in task.source_dictionary for tag in new_tags):
        raise UsageError(f"--task {name_of(loaded.cfg.task)} has no --langs to add a language to")
    return task


def _save(loaded: Loaded, task: Any, members: list[list[int]], folder: Path, job: VocabJob) -> None:
    """Adam's moments are of the old rows, so the checkpoint has no optimizer state."""
    cfg, size = loaded.cfg, len(_dictionary(loaded))
    weights = rows.resized(loaded.model.state_dict(), size, members)
    drop_fused_copies(weights)
    state = new_checkpoint(cfg, weights, task, folder, job.out)
    if spares := loaded.extra_state.get(THEIR_SPARES):
        kept = rows.resized(spares["weights"], size, members)
        state["extra_state"][THEIR_SPARES] = spares | {"weights": kept}
    try:
        task.build_model(cfg.model).load_state_dict(dict(weights), model_cfg=cfg.model)
    except RuntimeError as error:
        raise UsageError(
            f"--arch {name_of(cfg.model)} has more that depends on its vocabulary than "
            f"embeddings and an output layer. {error}"
        ) from None
    storage.save(str(folder / files.MODEL), state)


def _change(job: VocabJob, loaded: Loaded, texts: list[Text], folder: Path) -> list[str]:
    """Returns the model's languages."""
    old, source = _dictionary(loaded), _tokenizer_folder(loaded, job.checkpoint)
    stored, file_names = dictionary_files.read(loaded.folders[0], old)
    files.copy_tokenizer(source, folder)
    before = _measure(folder, old, texts)
    segmenters = _segmenters(folder, old, source)
    tags = _tags(old, segmenters, languages_of(loaded.task))
    new_tags = _new_tags(job.languages, tags)
    if new_tags and imported.is_m2m100(folder):
        imported.open_to_new_languages(folder, old.symbols, tags)
        segmenters = _segmenters(folder, old, source)
    main = segmenters[0]
    names = imported.spellings(main, old.symbols) if isinstance(main, TokenizerJson) else {}
    imported.spell_new_tags([*tags, *new_tags], names)

    ordinary = [symbol for symbol in old.symbols if symbol in main.scores]
    joined = _extend(segmenters, texts[: len(job.extend_to)], job.subwords)
    taken = {*old.symbols, *names.values()}
    pieces = [piece for piece in joined if piece not in taken]
    if job.trim_to:
        used = choosing.used_pieces(main, texts[len(job.extend_to) :])
        needed = choosing.needed_pieces(segmenters, [*used, *joined])
        for segmenter in segmenters:
            segmenter.keep(needed)
        kept = {*needed, *main.reserved, *tags, *old.symbols[: old.nspecial], "<mask>"}
        stored = [symbol for symbol in stored if symbol in kept]

    symbols = dictionary_files.inserted(stored, pieces, tags, list(new_tags))
    new_names = (Path(f"dict.{language}.txt") for language in _languages(new_tags))
    dictionary_files.write(symbols, old, {*file_names, *new_names}, folder)
    task = _new_task(loaded, list(new_tags), folder)
    new = task.source_dictionary
    if isinstance(segmenters[-1], PiecesModel):
        (folder / files.PIECES).write_bytes(segmenters[-1].serialized())
    if (folder / files.ORIGINAL).is_dir():
        imported.renumber(folder, main, names, [*tags, *new_tags], old, new)

    starts = rows.relatives(pieces, old.indices, joined, ordinary) | new_tags
    members = [[old.indices[x] for x in starts.get(symbol, [symbol])] for symbol in new.symbols]
    _save(loaded, task, members, folder, job)
    for text, *sides in zip(texts, before, _measure(folder, new, texts), strict=True):
        was, now = (f"{count:,} tokens, {unknown / count:.2%} unknown" for count, unknown in sides)
        print(f"{text.path}: {now} (before: {was})")
    print(
        f"the dictionary has {len(new):,} entries: {len(new) - len(starts):,} of the old "
        f"{len(old):,}, {len(pieces):,} new pieces and {len(new_tags)} new tags"
    )
    return _languages([*tags, *new_tags])


def change_vocabulary(job: VocabJob) -> None:
    paths = [find(path) for path in (*job.extend_to, *job.trim_to)]
    with (
        model_folder(job.out, "model") as (folder, description),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        texts = survey([Wanted(path, job.text_key) for path in paths], Path(scratch))
        loaded = load_model(job.checkpoint, job.data, job.user_dir)
        if languages := _change(job, loaded, texts, folder):
            files.write_languages(languages, folder)
        described = loaded.folders[-1] / DESCRIPTION
        old_description = json.loads(described.read_bytes()) if described.exists() else {}
        if flags := old_description.get(files.FINE_TUNING):
            description[files.FINE_TUNING] = flags
    print(f"wrote {job.out / files.MODEL}; prepare its data with --vocab-from {job.out}")
    if job.languages:
        print(f"{job.out / files.LANGUAGES} has its languages, in the order that --langs needs")
