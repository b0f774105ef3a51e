"""The tags and markers that a task puts around a text, as seen in its own batches.

No flag is interpreted here. The task loads its data with a known sentence in the place of each
real one, and whatever surrounds that sentence in a batch is the frame.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset, data_utils

from fairseq_tpu.errors import UsageError
from fairseq_tpu.family import with_our_tasks
from fairseq_tpu.hub.bridge import Outgoing
from fairseq_tpu.hub.loading import name_of, options_of
from fairseq_tpu.patches import replaced

_WORDS = (4, 5, 6)
_EXAMPLES = 32
_TOKENS = 20_000
"""About this many of each side's own are kept, to check a tokenizer on."""
_PLAIN = {
    **dict.fromkeys(("mask", "insert", "rotate", "permute_sentences"), 0.0),
    **dict.fromkeys(("mask_whole_words", "load_alignments"), False),
    **dict.fromkeys(("extra_data", "extra_lang_pairs"), None),
    "sample_break_mode": "eos",
}
"""With these, an example is one sentence without noise."""

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Frame:
    before: Ids
    after: Ids
    between: Ids | None = None
    """If an example is two texts."""


@dataclass(frozen=True)
class Side:
    dictionary: Any
    frame: Frame
    sentences: list[list[int]]
    """Some of the task's own, as they are stored, without `</s>`."""


@dataclass(frozen=True)
class Framing:
    source: Side
    target: Side | None
    decoder_start: int | None


class _KnownSentences(FairseqDataset):
    def __init__(self, count: int, eos: int) -> None:
        self._sentence = torch.tensor([*_WORDS, eos])
        self.sizes = np.full(count, len(self._sentence))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> torch.Tensor:
        return self._sentence.clone()

    def size(self, index: int) -> int:
        return len(self._sentence)

    num_tokens = size


def _options(task: Any) -> Any:
    return options_of(task.cfg if task.cfg is not None else task.args)


def languages_of(task: Any) -> list[str]:
    languages = _options(task).get("langs") or getattr(task, "langs", None) or []
    return languages.split(",") if isinstance(languages, str) else list(languages)


def _choose_languages(job: Outgoing) -> tuple[str | None, str | None]:
    """Narrows a task of several languages to those that the export is for."""
    task, asked = job.task, (job.flags.source_lang, job.flags.target_lang)
    trained_pair = (_options(task).get("source_lang"), _options(task).get("target_lang"))
    if hasattr(task, "data_manager"):
        pairs = [tuple(pair.split("-")) for pair in task.lang_pairs]
        fitting = (x for x in pairs if all(a in (None, b) for a, b in zip(asked, x, strict=True)))
        source, target = next(fitting, asked)
        if source not in task.source_langs or target not in task.target_langs:
            raise UsageError(
                f"--source-lang and --target-lang must be of {','.join(task.lang_pairs)}"
            )
        task.data_manager.lang_pairs, several = [f"{source}-{target}"], len(pairs) > 1
    elif trained_pair == (None, None) and (languages := languages_of(task)):
        source = target = asked[0] or asked[1] or languages[0]
        if source not in languages or asked[1] not in (None, source):
            raise UsageError(f"this model is for one language at a time, of {','.join(languages)}")
        task.langs, several = source, len(languages) > 1
    elif all(given in (None, has) for given, has in zip(asked, trained_pair, strict=True)):
        return trained_pair
    else:
        raise UsageError("this model has no choice of languages; drop --source- and --target-lang")
    if several:
        print(f"the export is set for {source}-{target}; see --source-lang and --target-lang")
    return source, target


def _write_empty_split(folder: Path, task: Any, source: str | None, target: str | None) -> None:
    """The files that fairseq's tasks look for, for a model whose data is gone."""
    inputs = 2 + max(0, _options(task).get("num_classes") or 0)
    prefixes = [f"valid.{source}-{target}.{side}" for side in (source, target)]
    prefixes += [f"{source}/valid" if source else "valid"]
    for prefix in (*prefixes, *(f"input{number}/valid" for number in range(inputs))):
        (folder / prefix).parent.mkdir(exist_ok=True)
        for suffix in ("idx", "bin"):
            (folder / f"{prefix}.{suffix}").touch()
    _options(task)["data"] = str(folder)
    if "dataset_impl" in _options(task):
        _options(task)["dataset_impl"] = "mmap"


def _some_sentences(stored: Any, eos: int) -> list[list[int]]:
    step = max(1, int(np.sum(stored.sizes)) // _TOKENS)
    places = range(0, len(stored), step)
    if getattr(stored, "supports_prefetch", False):
        stored.prefetch(places)
    return [[token for token in stored[place].tolist() if token != eos] for place in places]


def _load(task: Any, split: str, real: bool) -> tuple[list[Any], list[list[list[int]]]]:
    """Batches of one example each, and the real sentences of each file that the task has read."""
    load, texts, counts = data_utils.load_indexed_dataset, [], [_EXAMPLES]
    sides = (task.source_dictionary, task.target_dictionary)

    def known_sentences(path: str, dictionary: Any = None, *args: Any, **kwargs: Any) -> Any:
        if dictionary is None or dictionary not in sides:
            return load(path, dictionary, *args, **kwargs)
        stored = load(path, dictionary, *args, **kwargs) if real else None
        if stored is None and (real or not Path(f"{path}.idx").exists()):
            return None
        texts.append(_some_sentences(stored, dictionary.eos()) if real else [])
        counts.append(1 if stored is None else len(stored))
        return _KnownSentences(counts[-1], dictionary.eos())

    if hasattr(task, "data_manager"):
        task.data_manager._num_shards_dict.clear()
    with replaced(data_utils, "load_indexed_dataset", known_sentences):
        task.load_dataset(split)
    dataset = task.dataset(split)
    return [dataset.collater([dataset[n]]) for n in range(min(len(dataset), *counts))], texts


def _batches(job: Outgoing) -> tuple[list[Any], list[list[list[int]]]]:
    task, pair, options = job.task, _choose_languages(job), _options(job.task)
    # Ours may have flags that stock's lacks, such as --no-bos.
    if issubclass(ours := with_our_tasks({}).get(name_of(job.cfg.task), object), type(task)):
        task.__class__ = ours
    for name in _PLAIN.keys() & set(options):
        options[name] = _PLAIN[name]
    errors = []
    with tempfile.TemporaryDirectory() as empty:
        subsets = (job.cfg.dataset.valid_subset.split(",")[0], job.cfg.dataset.train_subset, None)
        for split in subsets:
            if split is None:
                _write_empty_split(Path(empty), task, *pair)
            try:
                batches, texts = _load(task, split or "valid", real=split is not None)
            except (OSError, AssertionError, UsageError) as error:
                errors.append(error)
            else:
                if batches:
                    return batches, texts or [[]]
    raise UsageError(
        f"--task {name_of(job.cfg.task)} needs its data to show how it tags a text; give the "
        f"folder as --data. {next(iter(errors), '')}"
    )


def _frame(row: torch.Tensor, pad: int) -> Frame | None:
    ids, size = tuple(token for token in row.tolist() if token != pad), len(_WORDS)
    starts = [place for place in range(len(ids)) if ids[place : place + size] == _WORDS]
    if len(starts) not in (1, 2):
        return None
    between = ids[starts[0] + size : starts[1]] if len(starts) == 2 else None
    return Frame(ids[: starts[0]], ids[starts[-1] + size :], between)


def _frames(batch: Any, pad: int, generates: bool) -> tuple[Frame | None, Frame | None, int | None]:
    inputs = next(value for key, value in batch.items() if key.startswith("net_input"))
    source, target = inputs["src_tokens"][0], batch.get("target")
    if (previous := inputs.get("prev_output_tokens")) is None:
        is_aligned = target is not None and target[0].shape == source.shape
        if is_aligned and not target.is_floating_point():
            source = torch.where(target[0] != pad, target[0], source)  # The masked words.
        return _frame(source, pad), None, None
    start = int(previous[previous != pad][0])
    return _frame(source, pad), _frame(target[0], pad) if generates else None, start


def framing_of(job: Outgoing, generates: bool) -> Framing:
    batches, texts = _batches(job)
    task = job.task
    seen = {_frames(batch, task.source_dictionary.pad(), generates) for batch in batches}
    source, target, start = seen.pop()
    if seen or source is None or (generates and target is None):
        raise UsageError(
            f"--task {name_of(job.cfg.task)} does more to a text than put the same tags around "
            "it, and no tokenizer of transformers can follow that"
        )
    if target is None:
        sentences = [sentence for text in texts for sentence in text]
        return Framing(Side(task.source_dictionary, source, sentences), None, start)
    source_side = Side(task.source_dictionary, source, texts[0])
    target_side = Side(task.target_dictionary, target, texts[-1])
    return Framing(source_side, target_side, start)
