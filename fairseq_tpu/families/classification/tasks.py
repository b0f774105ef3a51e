"""The stock tasks, with their labels checked. XLA would take a label beyond the classes."""

import io
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data import data_utils
from fairseq.tasks.sentence_prediction import SentencePredictionTask
from fairseq.tasks.sentence_ranking import SentenceRankingTask

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.text_files import read_lines, whole_number
from fairseq_tpu.patches import replaced

Reader = Callable[[str], str | None]
"""From a label's line to that line as fairseq reads it, or None if it is bad."""


def _check_classes(classes: int | None) -> None:
    if not classes or classes < 0:
        raise UsageError("give --num-classes: how many classes, options or values an example has")


def _check_counts(prefixes: Sequence[Path], combine: bool, labels: Path | None) -> None:
    counts = {}
    for prefix in prefixes:
        if (found := data_utils.load_indexed_dataset(str(prefix), combine=combine)) is not None:
            counts[f"{prefix}.bin"] = len(found)
    if labels is not None and labels.exists():
        counts[str(labels)] = sum(1 for _ in read_lines(labels, lone_returns=True))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise UsageError(f"every file needs one line for each example, but {listed}")


def _reading_labels(stock: type, read: Reader, wanted: str) -> AbstractContextManager[None]:
    def open_labels(name: str) -> io.StringIO:
        path = Path(name)
        lines = []
        for number, line in enumerate(read_lines(path, lone_returns=True), 1):
            if (plain := read(line.strip())) is None:
                raise UsageError(f"{path}, line {number}: {line[:60]!r} is not {wanted}")
            lines.append(plain + "\n")
        return io.StringIO("".join(lines))

    return replaced(sys.modules[stock.__module__], "open", open_labels)


def _require(prefixes: Sequence[Path], why: str) -> None:
    for prefix in prefixes:
        if not (prefix.exists() or Path(f"{prefix}.idx").exists()):
            raise UsageError(f"there is no {prefix}.idx; {why}")


class TpuSentencePredictionTask(SentencePredictionTask):
    @classmethod
    def setup_task(cls, cfg: Any, **kwargs: Any) -> Any:
        _check_classes(cfg.num_classes)
        return super().setup_task(cfg, **kwargs)

    def _values(self, line: str) -> str | None:
        try:
            values = [float(word) for word in line.split()]
        except ValueError:
            return None
        usable = len(values) == self.cfg.num_classes and all(map(math.isfinite, values))
        return line if usable else None

    def load_dataset(self, split: str, combine: bool = False, **kwargs: Any) -> Any:
        texts = [Path(self.cfg.data, name, split) for name in ("input0", "input1")]
        labels, regression = Path(self.cfg.data, "label", split), self.cfg.regression_target
        _require(texts[:1], "see --train-subset and --valid-subset")
        wanted = f"{self.cfg.num_classes} finite number(s), as --num-classes says"
        try:
            with _reading_labels(SentencePredictionTask, self._values, wanted):
                dataset = super().load_dataset(split, combine, **kwargs)
        except AssertionError:
            values = Path(f"{labels}.label") if regression else None
            _check_counts(texts if regression else [*texts, labels], combine, values)
            raise
        if not regression:
            self._check_labels(labels, combine)
        return dataset

    def _check_labels(self, prefix: Path, combine: bool) -> None:
        names, classes = self.label_dictionary, self.cfg.num_classes
        labels = data_utils.load_indexed_dataset(str(prefix), names, combine=combine)
        if labels is None:
            return
        if getattr(labels, "supports_prefetch", False):
            labels.prefetch(range(len(labels)))
        for line in range(1, len(labels) + 1):
            words = [word for word in np.asarray(labels[line - 1]).tolist() if word != names.eos()]
            if len(words) != 1:
                problem = f"has {len(words)} words, and a label is one"
            elif words[0] < names.nspecial:
                problem = f"has a label that is not in {prefix.with_name('dict.txt')}"
            elif (number := words[0] - names.nspecial + 1) > classes:
                problem = f"has {names[words[0]]!r}, class {number}, but --num-classes is {classes}"
            else:
                continue
            raise UsageError(f"{prefix}.bin: line {line} of its text {problem}")


class TpuSentenceRankingTask(SentenceRankingTask):
    @classmethod
    def setup_task(cls, args: Any, **kwargs: Any) -> Any:
        _check_classes(args.num_classes)
        if args.criterion != "sentence_ranking":
            raise UsageError("--task sentence_ranking needs --criterion sentence_ranking")
        return cls(args, super().setup_task(args, **kwargs).dictionary)

    def _option(self, line: str) -> str | None:
        option = whole_number(line)
        return str(option) if option in range(self.args.num_classes) else None

    def load_dataset(self, split: str, combine: bool = False, **kwargs: Any) -> Any:
        options = self.args.num_classes
        texts = [Path(self.args.data, f"input{n}", split) for n in range(options + 1)]
        _require(texts, f"--num-classes {options} reads a context and {options} options")
        try:
            wanted = f"an option from 0 to {options - 1}; see --num-classes"
            with _reading_labels(SentenceRankingTask, self._option, wanted):
                return super().load_dataset(split, combine, **kwargs)
        except (AssertionError, ValueError):
            _check_counts(texts, combine, Path(self.args.data, "label", f"{split}.label"))
            raise
